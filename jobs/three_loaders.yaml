# The usual comparison, on all prepared data:  feedbench run jobs/three_loaders.yaml
loader: [webdataset, streaming, ray]
batch_size: [32, 64, 128]
