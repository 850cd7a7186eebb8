package tools

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

// The go.mod files in kwok/ and virtual-kubelet/ pin the same versions; a build checks that.
const (
	kwokVersion     = "v0.8.0"
	upstreamVersion = "v1.14.1"
	// Debian 12's. Its revision is left open, since the archive drops old ones.
	containerdVersion = "1.6.20"
)

// StockNode locates the programs of an ordinary node.
type StockNode struct {
	Kubelet, Containerd, Shim string
}

// Kwok locates kwok, and the files of its stock fast stages, with node leases.
type Kwok struct {
	Program string
	Stages  []string
}

// InstallStockNode fetches conda-forge's kubelet and Debian's containerd. Without
// micromamba it takes both from PATH.
func InstallStockNode(ctx context.Context, progress io.Writer) (StockNode, error) {
	const shim = "containerd-shim-runc-v2"
	if !useConda() {
		var node StockNode
		var missing [3]error
		node.Kubelet, missing[0] = exec.LookPath("kubelet")
		node.Containerd, missing[1] = exec.LookPath("containerd")
		node.Shim, missing[2] = exec.LookPath(shim)
		if err := errors.Join(missing[:]...); err != nil {
			return StockNode{}, fmt.Errorf("without micromamba, a kubelet and containerd must be on PATH: %w", err)
		}
		return node, nil
	}
	dir, err := cacheDir()
	if err != nil {
		return StockNode{}, err
	}
	c := cache{dir: dir, progress: progress}
	kubelet, err := c.ensure(ctx, "kubelet-"+kubernetesVersion, func(ctx context.Context, dir string) error {
		fmt.Fprintf(progress, "Installing the kubelet %s from conda-forge into %s.\n", kubernetesVersion, c.dir)
		return fetch(ctx, dir, "kubernetes-node="+strings.TrimPrefix(kubernetesVersion, "v"))
	})
	if err != nil {
		return StockNode{}, err
	}
	containerd, err := c.ensure(ctx, "containerd-"+containerdVersion+"-deb", func(ctx context.Context, dir string) error {
		return c.unpackDeb(ctx, dir, "containerd="+containerdVersion+"*")
	})
	if err != nil {
		return StockNode{}, fmt.Errorf("%w\nThat takes Debian 12, after apt-get update. "+
			"Set E2E_FROM_SOURCE=1 to use the kubelet and containerd on PATH", err)
	}
	return StockNode{
		Kubelet:    filepath.Join(kubelet, "bin", "kubelet"),
		Containerd: filepath.Join(containerd, "usr/bin/containerd"),
		Shim:       filepath.Join(containerd, "usr/bin", shim),
	}, nil
}

// InstallKwok is Install for kwok.
func InstallKwok(ctx context.Context, modules string, progress io.Writer) (Kwok, error) {
	dir, err := cacheDir()
	if err != nil {
		return Kwok{}, err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	root, err := c.ensure(ctx, "kwok-"+kwokVersion, c.buildKwok)
	if err != nil {
		return Kwok{}, err
	}
	kwok := Kwok{Program: filepath.Join(root, "bin", "kwok")}
	for _, stage := range []string{
		"node/fast/node-initialize", "node/heartbeat-with-lease/node-heartbeat-with-lease",
		"pod/fast/pod-ready", "pod/fast/pod-complete", "pod/fast/pod-delete",
	} {
		kwok.Stages = append(kwok.Stages, filepath.Join(root, "stages", stage+".yaml"))
	}
	return kwok, nil
}

func (c cache) buildKwok(ctx context.Context, dir string) error {
	if err := c.buildRival(ctx, dir, "kwok", kwokVersion); err != nil {
		return err
	}
	list := command(ctx, "go", "list", "-C", filepath.Join(c.modules, "kwok"), "-m", "-f", "{{.Dir}}", "sigs.k8s.io/kwok")
	list.Stderr = c.progress
	source, err := list.Output()
	if err != nil {
		return fmt.Errorf("go list: %w", err)
	}
	return os.CopyFS(filepath.Join(dir, "stages"), os.DirFS(filepath.Join(strings.TrimSpace(string(source)), "kustomize", "stage")))
}

// InstallUpstream is Install for the upstream virtual-kubelet, and returns its path.
func InstallUpstream(ctx context.Context, modules string, progress io.Writer) (string, error) {
	const name = "virtual-kubelet"
	dir, err := cacheDir()
	if err != nil {
		return "", err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	root, err := c.ensure(ctx, name+"-"+upstreamVersion, func(ctx context.Context, dir string) error {
		return c.buildRival(ctx, dir, name, upstreamVersion)
	})
	return filepath.Join(root, "bin", name), err
}

func (c cache) buildRival(ctx context.Context, dir, name, version string) error {
	fmt.Fprintf(c.progress, "Building %s %s into %s. This takes several minutes, once.\n", name, version, c.dir)
	program := filepath.Join(dir, "bin", name)
	if err := c.build(ctx, name, "-o", program); err != nil {
		return err
	}
	return checkVersion(program, version)
}
