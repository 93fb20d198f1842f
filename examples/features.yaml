# Sequences of float features, such as JapaneseVowels. From the repository's root:
#   lightning-ext fit --config examples/features.yaml [--data.train JapaneseVowels_TRAIN.ts]
model:
  class_path: lightning_ext.SequenceClassifier
data:
  class_path: examples.synthetic.FeatureSequenceData
