# For running inside a cluster. After `make dist`:
#   docker buildx build --file deploy/package/Dockerfile dist
FROM scratch AS archive
ARG TARGETARCH TARGETVARIANT
ADD vkubelet_linux_${TARGETARCH}${TARGETVARIANT}.tar.gz /

FROM gcr.io/distroless/static-debian12
LABEL org.opencontainers.image.source=https://github.com/vkubelet/vkubelet
COPY --from=archive /vkubelet /usr/bin/vkubelet
USER 65532:65532
ENV HOME=/home/nonroot
ENTRYPOINT ["/usr/bin/vkubelet"]
