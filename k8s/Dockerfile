# From the project's root:
#   docker build -f k8s/Dockerfile -t afnplus .                          (GPU)
#   docker build -f k8s/Dockerfile -t afnplus --build-arg DEVICE=cpu .
FROM python:3.14-slim-trixie
ARG DEVICE=cuda

# KubeRay's probes call wget, and Ray's log monitor ps.
RUN apt-get update && apt-get install --yes --no-install-recommends procps wget && rm -r /var/lib/apt/lists
RUN useradd --create-home --uid 1000 afnplus

# torch's wheels bring their own CUDA libraries, so only the driver comes from the node.
RUN if [ "$DEVICE" = cpu ]; then pip install --no-cache-dir torch==2.14.1 --index-url https://download.pytorch.org/whl/cpu; fi
COPY pyproject.toml hatch_build.py README.md /src/
COPY conf /src/conf
COPY jobs /src/jobs
COPY pipeline /src/pipeline
RUN AFNPLUS_DEVICE=$DEVICE pip install --no-cache-dir '/src[cluster]' && rm -r /src

# GKE mounts the node's driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0 PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/afnplus
