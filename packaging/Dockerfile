# From the repository's root: docker build --file packaging/Dockerfile --tag tierio:0.1.0 .
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends dpkg-dev python3
WORKDIR /source
COPY . .
RUN make deb

FROM debian:bookworm-slim
RUN --mount=type=bind,from=build,source=/source/target/dist,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive \
        apt-get install --yes --no-install-recommends /packages/tierio_*.deb ibverbs-providers \
    && rm -rf /var/lib/apt/lists/*
ENV TIERIO_CACHE_DIR=/var/lib/tierio
VOLUME /var/lib/tierio
# With no shell in between, so that the node gets SIGTERM.
ENTRYPOINT ["tierio"]
CMD ["serve"]
