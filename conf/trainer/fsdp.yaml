strategy: fsdp
processes: 2
