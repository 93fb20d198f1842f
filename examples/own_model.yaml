# A subclass with its own encoder, both in own_model.py. From the repository's root:
#   lightning-ext fit --config examples/own_model.yaml [--data.train_file train.csv]
model:
  class_path: examples.own_model.SparseClassifier
  init_args:
    l1: 1.0e-4
    pooling: attention
    encoder:
      class_path: examples.own_model.GatedConvolution
      init_args: {width: 128, window: 3}
data:
  class_path: examples.synthetic.TextClassificationData
