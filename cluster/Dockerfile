# The image for rayjob.yaml. From the folder that holds cluster/:
#
#   docker build --platform linux/amd64 -f cluster/Dockerfile -t IMAGE . && docker push IMAGE
#
# The torch wheel brings its own CUDA libraries, so the base needs none.
FROM python:3.11-slim
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONPATH=/app
# KubeRay's probes use wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget \
    && rm -rf /var/lib/apt/lists/* && useradd --create-home --uid 1000 ray
COPY constraints.txt cluster/requirements.txt /app/
RUN pip install --no-cache-dir --constraint /app/constraints.txt --requirement /app/requirements.txt
COPY storyray /app/storyray
USER 1000
WORKDIR /home/ray
