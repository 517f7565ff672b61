FROM python:3.13-bookworm AS build
COPY . /source
RUN pip wheel --no-cache-dir --wheel-dir /wheels /source

FROM python:3.13-slim-bookworm
RUN --mount=from=build,source=/wheels,target=/wheels \
    pip install --no-cache-dir --no-index /wheels/*.whl

# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home gputrail \
    && install -d -o gputrail -m 700 /data/spool /data/store
USER gputrail
ENV GPUTRAIL_SPOOL=/data/spool GPUTRAIL_STORE=/data/store
ENTRYPOINT ["gputrail"]
CMD ["--help"]
