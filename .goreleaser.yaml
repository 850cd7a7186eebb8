# DIST_QUICK=1 builds linux/amd64 alone and without -trimpath, from the build cache of `make build`.
version: 2
project_name: vkubelet

builds:
  - &build
    id: linux-amd64
    targets: [linux_amd64_v1]
    env: [CGO_ENABLED=0]
    flags: ['-trimpath={{ not (isEnvSet "DIST_QUICK") }}']
    tags: [urfave_cli_no_docs]
    ldflags: ["-s -w -X main.version=v{{ .Version }}"]
    mod_timestamp: "{{ .CommitTimestamp }}"
  - <<: *build
    id: others
    targets: [linux_arm64, linux_arm_7, darwin_amd64_v1, darwin_arm64]
    skip: '{{ isEnvSet "DIST_QUICK" }}'

snapshot:
  version_template: "{{ incpatch .Version }}-dev.g{{ .ShortCommit }}"

# File names have no version, so that releases/latest/download/<name> stays valid.
archives:
  - name_template: &name "vkubelet_{{ .Os }}_{{ .Arch }}{{ with .Arm }}v{{ . }}{{ end }}"
    builds_info: &root {owner: root, group: root}
    files:
      - {src: README.md, info: *root}
      - {src: deploy/vkubelet.env, strip_parent: true, info: {owner: root, group: root, mode: 0600}}
      - {src: deploy/kubernetes/*.yaml, info: *root}
      - {src: agent/local/completion/*, dst: completion, strip_parent: true, info: *root}
      - {src: 'deploy/{{ if eq .Os "darwin" }}launchd{{ else }}systemd{{ end }}/*', strip_parent: true, info: *root}

nfpms:
  - file_name_template: *name
    formats: [deb, rpm]
    description: |-
      Virtual kubelet in one static binary
      It joins a Kubernetes cluster as a Node, and runs the pods that are scheduled to it.
    homepage: https://github.com/vkubelet/vkubelet
    maintainer: Vkubelet maintainers <maintainers@users.noreply.vkubelet.example>
    section: admin
    # Only the container provider needs these.
    recommends: [crun, containernetworking-plugins, iptables, ca-certificates]
    contents:
      - {src: deploy/systemd/*.service, dst: /usr/lib/systemd/system/, file_info: {mode: 0644}}
      - {src: deploy/systemd/*.conf, dst: /usr/share/vkubelet/deploy/systemd/, file_info: {mode: 0644}}
      - {src: deploy/kubernetes/*.yaml, dst: /usr/share/vkubelet/deploy/kubernetes/, file_info: {mode: 0644}}
      - {src: agent/local/completion/vkubelet.bash, dst: /usr/share/bash-completion/completions/vkubelet, file_info: {mode: 0644}}
      - {src: agent/local/completion/vkubelet.fish, dst: /usr/share/fish/vendor_completions.d/vkubelet.fish, file_info: {mode: 0644}}
      - {src: agent/local/completion/vkubelet.zsh, dst: /usr/share/zsh/vendor-completions/_vkubelet, packager: deb, file_info: {mode: 0644}}
      - {src: agent/local/completion/vkubelet.zsh, dst: /usr/share/zsh/site-functions/_vkubelet, packager: rpm, file_info: {mode: 0644}}
      - {src: deploy/package/needrestart.conf, dst: /etc/needrestart/conf.d/vkubelet.conf, type: config, file_info: {mode: 0644}}
      - {dst: /etc/vkubelet, type: dir, file_info: {mode: 0755}}
      - {src: deploy/vkubelet.env, dst: /etc/vkubelet/vkubelet.env, type: config|noreplace, file_info: {mode: 0600}}
    scripts:
      postinstall: deploy/package/postinstall.sh
      preremove: deploy/package/preremove.sh
      postremove: deploy/package/postremove.sh

checksum:
  name_template: checksums.txt

release:
  github: {owner: vkubelet, name: vkubelet}
  prerelease: auto
