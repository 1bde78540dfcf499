_target_: toys.TwoTerms
