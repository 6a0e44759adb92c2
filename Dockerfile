# The image that jobs run in. torch's wheel brings the CUDA libraries; the machine brings the driver.
ARG BASE=python:3.11-slim-bookworm
FROM ${BASE}

# GKE mounts the driver's libraries and nvidia-smi under /usr/local/nvidia, and leaves it to the image to look there.
ENV PATH=/opt/venv/bin:$PATH:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONUNBUFFERED=1 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# Triton compiles a small launcher for each of Liger's kernels.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*

# torch first: its layer is most of the image, and changes least.
# For a V100 or a driver before 580, name the package index that has torch's build for CUDA 12.6.
ARG TORCH_INDEX_URL=
COPY constraints.txt /opt/source/
RUN python3 -m venv /opt/venv \
    && grep ^torch== /opt/source/constraints.txt > /opt/source/torch.txt \
    && pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} --requirement /opt/source/torch.txt

COPY pyproject.toml /opt/source/
RUN python -c "import tomllib; project = tomllib.load(open('/opt/source/pyproject.toml', 'rb'))['project']; \
        extras = map(project['optional-dependencies'].get, ['deepspeed', 'liger', 'mlflow', 'tensorboard', 'wandb']); \
        print(*sum(extras, project['dependencies']), sep='\n')" \
        > /opt/source/requirements.txt \
    && pip install --no-cache-dir --constraint /opt/source/constraints.txt --requirement /opt/source/requirements.txt

COPY . /opt/source/
RUN pip install --no-cache-dir --no-deps /opt/source \
    && rm -r /opt/source \
    && useradd --create-home --uid 1000 finetune

# By number, which a cluster that requires runAsNonRoot can check.
USER 1000
WORKDIR /home/finetune
CMD ["prefect-finetune", "--help"]
