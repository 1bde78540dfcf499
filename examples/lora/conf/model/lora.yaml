_target_: peft.get_peft_model
model:
  _target_: transformers.AutoModelForCausalLM.from_pretrained
  _args_:
    - ${dataset.pretrained}
peft_config:
  _target_: peft.LoraConfig
  task_type: CAUSAL_LM
  r: 8
  lora_alpha: 16
  target_modules: [c_attn]
  fan_in_fan_out: true  # GPT-2 keeps its weights transposed
