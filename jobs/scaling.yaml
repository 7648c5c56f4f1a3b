# How throughput grows with ranks, on two nodes of 8 GPUs.
loader: [webdataset, streaming, ray]
dataset: images
batch_size: 128
ranks: [1, 8, 16]
num_workers: [4, 8]
