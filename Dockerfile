# A server for a folder of versions; see docs/serving.md. This file has not been built or tested.
#
#   docker build -t serrate .
#   docker run --read-only --tmpfs /tmp -p 8000:8000 -v "$PWD/versions:/versions:ro" serrate
FROM python:3.12-slim

# Kernels are compiled below, for every level of x86-64 that the building machine can run.
ENV SERRATE_PORTABLE=1 NUMBA_CACHE_DIR=/opt/kernels PYTHONUNBUFFERED=1

# The default build of torch would bring gigabytes of CUDA.
COPY constraints.txt /source/
RUN pip install --no-cache-dir -c /source/constraints.txt torch \
    --index-url https://download.pytorch.org/whl/cpu

COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir -c /source/constraints.txt '/source[serve]' onnxruntime \
    && SERRATE_CACHE=/tmp/cache serrate compile \
    && chmod -R a+rX /opt/kernels \
    && rm -rf /source /tmp/cache

USER 65532:65532
EXPOSE 8000
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["serrate", "serve", "--host", "0.0.0.0"]
CMD ["/versions"]
