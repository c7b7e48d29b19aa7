# mvba study --config examples/my_study.yaml --out runs/my_study
model: {variant: baseline}
study:
  metric: fg_ari
  arms:
    baseline:
    k_means: {model.attention: "examples/my_idea.py:SoftKMeans"}
    distinct:
      model.loss: {class_path: "examples/my_idea.py:Distinct", init_args: {weight: 0.1}}
