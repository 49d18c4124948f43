"""Train transformer layers that FSDP2 shards."""

import gc
import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(2)))
for module in (*model, model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for _ in range(12):
    batch = torch.randn(4, 8, 32)
    nn.functional.mse_loss(model(batch), batch.roll(1, 1)).backward()
    optimizer.step()
    optimizer.zero_grad()

weights = torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()]).numpy()
print(f"\nweights={hashlib.sha256(weights).hexdigest()}\n", end="")

# Gloo's threads run until nothing refers to the group. One that frees a tensor while Python shuts down
# aborts the process, under torchrun too. DTensor's caches keep the mesh, so the mesh has to let go.
del model, module, optimizer
mesh._pg_registry.clear()
gc.collect()
dist.destroy_process_group()
