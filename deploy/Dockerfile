# Build from the repository's root. BEAM_VERSION and PYTHON_VERSION must be those of the machine that submits.
#   docker build -f deploy/Dockerfile --target worker -t REGISTRY/featpack:TAG .
#   docker build -f deploy/Dockerfile --target template -t REGISTRY/featpack-template:TAG .
ARG PYTHON_VERSION=3.11
ARG BEAM_VERSION=2.78.0

FROM gcr.io/dataflow-templates-base/python311-template-launcher-base AS launcher

# Beam's image starts a Dataflow worker by default, and a pool of workers for Flink when given --worker_pool.
FROM apache/beam_python${PYTHON_VERSION}_sdk:${BEAM_VERSION} AS worker
ARG BEAM_VERSION
COPY . /tmp/featpack
RUN pip install --no-cache-dir "/tmp/featpack[gcp,aws]" "apache-beam==${BEAM_VERSION}" \
    && rm -rf /tmp/featpack

# A Dataflow Flex Template. The one image launches the job and does its work.
FROM worker AS template
COPY --from=launcher /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
COPY deploy/launcher.py /template/launcher.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/launcher.py
