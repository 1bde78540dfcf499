_target_: project.Tagging
