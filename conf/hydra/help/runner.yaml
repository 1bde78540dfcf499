defaults:
  - default
  - _self_

app_name: runner
template: |
  Usage: python -m runner [-m] [command=NAME] [GROUP=OPTION] [KEY=VALUE ...]

  Commands (command=NAME)
    train     train, or continue run=DIR (the default); with -m, a sweep
    evaluate  score checkpoints: run=DIR checkpoint=best split=test
    predict   write predictions: run=DIR split=test output=FILE
    export    write an MLflow model: run=DIR output=DIR
    check     test a model and task before training them
    parity    hold a fast implementation against a reference
    ui        open MLflow's UI       sync  deliver what MLflow lacks
    init      write a starter project in this folder

  Config groups (GROUP=OPTION; ./conf is searched too)
  ${groups:}

  Examples: optimizer.lr=3e-4  trainer.processes=2  -m seed=0,1,2
  --cfg job prints the config, and --hydra-help lists Hydra's flags.
