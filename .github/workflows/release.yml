name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  release:
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    env:
      GITHUB_TOKEN: ${{ secrets.GITHUB_TOKEN }}
      IMAGE: ghcr.io/vkubelet/vkubelet
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # For the changelog.
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: 1.26.x
          check-latest: true
          cache: false
      - uses: mamba-org/setup-micromamba@v2
      - uses: docker/setup-buildx-action@v3
      - name: Publish the archives and packages
        run: |
          goreleaser=$(.ci/tool goreleaser)
          "$goreleaser" release --clean
      - name: Publish the image
        run: |
          tags=(--tag "$IMAGE:$GITHUB_REF_NAME")
          [[ $GITHUB_REF_NAME == *-* ]] || tags+=(--tag "$IMAGE:latest")
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GITHUB_TOKEN"
          docker buildx build --push --platform linux/amd64,linux/arm64,linux/arm/v7 "${tags[@]}" --file deploy/package/Dockerfile dist
