_target_: runner.tasks.LanguageModelling
# These three are for predictions.
new_tokens: 20
context: ${oc.select:dataset.context,null}
vocabulary: ${ref:dataset.vocabulary}  # null gives ids in place of text
