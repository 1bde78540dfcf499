_target_: toys.Contrastive
