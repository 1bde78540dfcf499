_target_: project.load
size: 2000
