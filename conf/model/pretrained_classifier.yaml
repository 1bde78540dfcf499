_target_: transformers.AutoModelForSequenceClassification.from_pretrained
_args_:
  - ${dataset.pretrained}
num_labels: ${ref:dataset.num_classes}
