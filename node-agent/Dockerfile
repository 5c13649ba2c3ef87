# From the top of the repository: docker build --file node-agent/Dockerfile --tag IMAGE .
# The build needs 9 GB of memory. `make image` builds the same with buildah, and fetches no image.
FROM docker.io/library/rust:1.95-bookworm AS build
RUN apt-get update && apt-get install -qy --no-install-recommends \
    gcc-aarch64-linux-gnu libc6-dev-arm64-cross gcc-x86-64-linux-gnu libc6-dev-amd64-cross
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    .ci/image-root /image

FROM scratch
LABEL org.opencontainers.image.title="Solopod node-agent" org.opencontainers.image.licenses="Apache-2.0"
COPY --from=build /image /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["/usr/local/bin/node-agent"]
CMD ["run"]
