package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

// programs locates what a run needs. The paths of the rest are empty.
type programs struct {
	controlPlane       tools.Paths
	stock              tools.StockNode
	kwok               tools.Kwok
	vkubelet, upstream string
	// self is this program, which is also the command of the gateway suite's pods.
	kubeProxy, self string
	// lacks says why a suite cannot run here. The others then run without it.
	lacks map[string]error
}

// install must first run outside the namespaces, where there is a network.
func install(ctx context.Context, o options) (p programs, err error) {
	if err := isolate.Possible(); err != nil {
		return p, fmt.Errorf("cannot make namespaces: %w", err)
	}
	if _, err := os.Stat(o.binary); err != nil {
		return p, fmt.Errorf("-vkubelet: %w", err)
	}
	p.vkubelet, p.lacks = o.binary, map[string]error{}
	if err := machine.Install(o.modules); err != nil {
		return p, err
	}
	if o.needsContainers() {
		if err := tools.CheckContainers("crun", "busybox"); err != nil {
			return p, err
		}
	}
	if o.needsSlurm() {
		if err := slurmsite.Install(o.modules); err != nil {
			return p, err
		}
		p.lacks["slurm"] = slurmsite.Check()
	}
	if o.needsGateway() {
		if err := p.installForGateway(ctx, o); err != nil {
			return p, err
		}
	}
	if lack := p.lacks[o.suites[0]]; lack != nil && len(o.suites) == 1 {
		return p, lack
	}
	if o.enters(kubelet, "container") {
		if p.stock, err = tools.InstallStockNode(ctx, os.Stderr); err != nil {
			return p, err
		}
	}
	if o.enters(kwok, "mock", "scale") {
		if p.kwok, err = tools.InstallKwok(ctx, o.modules, os.Stderr); err != nil {
			return p, err
		}
	}
	if o.enters(upstream, "mock") {
		if p.upstream, err = tools.InstallUpstream(ctx, o.modules, os.Stderr); err != nil {
			return p, err
		}
	}
	p.controlPlane, err = tools.Install(ctx, o.modules, os.Stderr)
	return p, err
}

func (p *programs) installForGateway(ctx context.Context, o options) (err error) {
	if p.lacks["gateway"] = tools.CheckContainers("crun", "iptables"); p.lacks["gateway"] != nil {
		return nil //nolint:nilerr // the suite is skipped, with that reason
	}
	if p.self, err = os.Executable(); err != nil {
		return err
	}
	p.kubeProxy, err = tools.InstallKubeProxy(ctx, o.modules, os.Stderr)
	return err
}

// makePrivate switches to copies of the contenders. Any other process that ran the
// same file would take a share of its pages, and so lower the measured memory.
func (p *programs) makePrivate(dir string) error {
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for name, path := range map[string]*string{
		"vkubelet": &p.vkubelet, "virtual-kubelet": &p.upstream, "kwok": &p.kwok.Program, "bench": &p.self,
		"kubelet": &p.stock.Kubelet, "containerd": &p.stock.Containerd, filepath.Base(p.stock.Shim): &p.stock.Shim,
	} {
		if *path == "" {
			continue
		}
		content, err := os.ReadFile(*path)
		if err != nil {
			return err
		}
		*path = filepath.Join(dir, name)
		if err := writeThrough(*path, content); err != nil {
			return err
		}
	}
	return nil
}

// writeThrough leaves the file on disk alone, as after a boot. Freshly written, it
// may be cached in huge pages, and a process that touches one is charged for all of it.
func writeThrough(path string, content []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL|os.O_SYNC, 0o755)
	if err != nil {
		return err
	}
	defer file.Close()
	if _, err := file.Write(content); err != nil {
		return err
	}
	return dropFromCache(file)
}
