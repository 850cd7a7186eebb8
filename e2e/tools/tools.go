// Package tools installs the control plane's programs and the container runtimes,
// pinned, into a cache outside the checkout.
//
// E2E_CACHE_DIR moves the cache from vkubelet/ in the user's cache folder.
// E2E_FROM_SOURCE=1 does without micromamba even where it is on PATH: Kubernetes is
// built with Go, and the runtimes are the host's.
package tools

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
)

// The go.mod files in etcd/ and kubernetes/ pin the same versions; a build checks that.
const (
	etcdVersion       = "v3.6.17"
	kubernetesVersion = "v1.34.3"
)

// Paths locates the installed programs.
type Paths struct {
	Etcd, APIServer, Scheduler, ControllerManager, Kubectl string
}

// Install fetches or builds whatever the cache lacks, and tells progress about it.
// modules is the folder of this package's source.
func Install(ctx context.Context, modules string, progress io.Writer) (Paths, error) {
	dir, err := cacheDir()
	if err != nil {
		return Paths{}, err
	}
	c := cache{dir: dir, modules: modules, progress: progress}

	// Packaged versions of etcd are too old for this API server's watches.
	etcd, err := c.ensure(ctx, "etcd-"+etcdVersion, c.buildEtcd)
	if err != nil {
		return Paths{}, err
	}
	kubernetes, err := c.ensureKubernetes(ctx, "kubernetes", c.buildKubernetes)
	if err != nil {
		return Paths{}, err
	}
	return Paths{
		Etcd:              filepath.Join(etcd, "bin", "etcd"),
		APIServer:         filepath.Join(kubernetes, "bin", "kube-apiserver"),
		Scheduler:         filepath.Join(kubernetes, "bin", "kube-scheduler"),
		ControllerManager: filepath.Join(kubernetes, "bin", "kube-controller-manager"),
		Kubectl:           filepath.Join(kubernetes, "bin", "kubectl"),
	}, nil
}

// InstallKubeProxy is Install for kube-proxy, and returns its path.
func InstallKubeProxy(ctx context.Context, modules string, progress io.Writer) (string, error) {
	return installCommand(ctx, modules, progress, "kube-proxy")
}

// InstallKubeadm is Install for kubeadm, and returns its path.
func InstallKubeadm(ctx context.Context, modules string, progress io.Writer) (string, error) {
	return installCommand(ctx, modules, progress, "kubeadm")
}

// installCommand installs one more of Kubernetes' programs.
func installCommand(ctx context.Context, modules string, progress io.Writer, name string) (string, error) {
	dir, err := cacheDir()
	if err != nil {
		return "", err
	}
	c := cache{dir: dir, modules: modules, progress: progress}
	root, err := c.ensureKubernetes(ctx, name, func(ctx context.Context, dir string) error {
		fmt.Fprintf(progress, "Building %s %s into %s. This takes a minute or two, once.\n", name, kubernetesVersion, c.dir)
		return c.buildCommands(ctx, dir, name)
	})
	return filepath.Join(root, "bin", name), err
}

// ensureKubernetes fetches all of Kubernetes' programs, or else builds only the named part.
func (c cache) ensureKubernetes(ctx context.Context, part string, build func(ctx context.Context, dir string) error) (string, error) {
	if useConda() {
		return c.ensure(ctx, "kubernetes-"+kubernetesVersion+"-conda", c.fetchKubernetes)
	}
	return c.ensure(ctx, part+"-"+kubernetesVersion+"-source", build)
}

func useConda() bool {
	_, err := exec.LookPath("micromamba")
	return err == nil && os.Getenv("E2E_FROM_SOURCE") != "1"
}

func cacheDir() (string, error) {
	if dir := os.Getenv("E2E_CACHE_DIR"); dir != "" {
		return filepath.Abs(dir)
	}
	dir, err := os.UserCacheDir()
	if err != nil {
		return "", fmt.Errorf("no folder for the installed programs, set E2E_CACHE_DIR: %w", err)
	}
	return filepath.Join(dir, "vkubelet"), nil
}
