// Conformance runs Kubernetes' own node tests against a container, cluster or slurm node,
// in namespaces of its own. `make conformance` builds and runs it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

type skip struct{ pattern, why string }

func skips() []skip {
	return []skip{
		{`\[Serial\]`, "they need the cluster to themselves"},
		{`\[Disruptive\]`, "they restart or reconfigure a kubelet"},
		{`should cap back-off at MaxContainerBackOff`, "it takes half an hour"},
		{`should enable privileged commands`, "it needs dummy links, which not every kernel has"},
	}
}

type options struct {
	binary, modules, programs, report string
	manifest                          string
	provider, focus, runtime          string
	procs                             int
	timeout                           time.Duration
}

func main() {
	var o options
	flag.StringVar(&o.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&o.modules, "tools", "e2e/tools", "the folder of the modules that pin the control plane")
	flag.StringVar(&o.manifest, "remote-manifest", "deploy/kubernetes/remote.yaml", "what the cluster provider needs in the remote cluster")
	flag.StringVar(&o.programs, "programs", "bin/conformance", "the folder with suite.test, ginkgo and agnhost")
	flag.StringVar(&o.report, "report", "bin/conformance/report", "the folder for logs and results")
	flag.StringVar(&o.provider, "provider", containerProvider, "the provider under test: container, slurm, or cluster with a kubelet as the remote node")
	flag.StringVar(&o.focus, "focus", "NodeConformance", "a regular expression on the names of the tests to run")
	flag.StringVar(&o.runtime, "runtime", "crun", "the OCI runtime: crun or runc")
	flag.IntVar(&o.procs, "procs", 16, "how many tests run at once")
	flag.DurationVar(&o.timeout, "timeout", 25*time.Minute, "how long all the tests may take")
	checkOnly := flag.Bool("check", false, "only check that the host has what it takes")
	flag.Parse()

	remoteNode, err := o.install()
	if err != nil || *checkOnly {
		os.Exit(exitCode(err))
	}
	run := func(images *registry.Registry) int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return exitCode(o.run(ctx, images, remoteNode))
	}
	if o.provider == slurmProvider {
		os.Exit(slurmsite.Run(func(site *slurmsite.Site) int { return run(site.Registry) }))
	}
	os.Exit(machine.Run(run))
}

func exitCode(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "conformance:", err)
	return 1
}

// install must first run outside the namespaces, where there is a network. It returns
// the remote node's programs, if there is to be one.
func (o options) install() (tools.StockNode, error) {
	if o.provider == slurmProvider {
		if err := slurmsite.Install(o.modules); err != nil {
			return tools.StockNode{}, err
		}
		return tools.StockNode{}, slurmsite.Check(hostPrograms()...)
	}
	if o.provider != containerProvider && o.provider != clusterProvider {
		return tools.StockNode{}, fmt.Errorf("the provider is %s, %s or %s, and not %q", containerProvider, clusterProvider, slurmProvider, o.provider)
	}
	if err := machine.Install(o.modules); err != nil {
		return tools.StockNode{}, err
	}
	if err := tools.CheckContainers(append(hostPrograms(), o.runtime)...); err != nil || o.provider == containerProvider {
		return tools.StockNode{}, err
	}
	return tools.InstallStockNode(context.Background(), os.Stderr)
}

// run stops nothing that it starts: all of it ends with the namespaces.
func (o options) run(ctx context.Context, images *registry.Registry, remoteNode tools.StockNode) (err error) {
	for _, path := range []*string{&o.binary, &o.programs, &o.report} {
		if *path, err = filepath.Abs(*path); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(o.report, 0o755); err != nil {
		return err
	}
	for _, name := range []string{resultsFile, suiteLog, agentLog, "kubelet.log", "containerd.log"} {
		if err := os.RemoveAll(filepath.Join(o.report, name)); err != nil {
			return err
		}
	}
	fmt.Println("Building stand-ins for the tests' images, and starting a cluster.")
	if err := pushStandIns(images, filepath.Join(o.programs, "agnhost")); err != nil {
		return err
	}
	installed, err := tools.Install(ctx, o.modules, os.Stderr)
	if err != nil {
		return err
	}
	cluster, err := controlplane.Start(ctx, controlplane.Options{Tools: installed, Dir: filepath.Join(os.TempDir(), "cluster"), IP: machine.IP})
	if err != nil {
		return err
	}
	switch o.provider {
	case clusterProvider:
		err = o.startClusterNode(ctx, cluster, installed, remoteNode, images.Host+"/"+pauseImage)
	case slurmProvider:
		err = o.startSlurmNode(ctx, cluster)
	default:
		err = o.startContainerNode(ctx, cluster)
	}
	if err != nil {
		return err
	}
	suiteErr := o.runSuite(ctx, cluster.Kubeconfig, installed.Kubectl, images.Host)
	results, err := readResults(filepath.Join(o.report, resultsFile))
	if err != nil {
		return errors.Join(suiteErr, err)
	}
	// Ginkgo fails for the known failures too.
	if results.anyFailed() {
		suiteErr = nil
	}
	return errors.Join(results.judge(os.Stdout, knownFailures(o.provider)), suiteErr)
}

func (o options) runSuite(ctx context.Context, kubeconfig, kubectl, registryHost string) error {
	var patterns []string
	for _, s := range skips() {
		fmt.Printf("Skipping %s: %s.\n", s.pattern, s.why)
		patterns = append(patterns, s.pattern)
	}
	registries := filepath.Join(os.TempDir(), "registries.yaml")
	if err := os.WriteFile(registries, fmt.Appendf(nil, "promoterE2eRegistry: %[1]s\ngcRegistry: %[1]s\n", registryHost), 0o644); err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(o.report, suiteLog))
	if err != nil {
		return err
	}
	defer log.Close()
	fmt.Printf("Running the tests that match %s. The logs are in %s.\n", o.focus, o.report)
	cmd := exec.CommandContext(ctx, filepath.Join(o.programs, "ginkgo"),
		"--no-color", fmt.Sprint("--procs=", o.procs), "--timeout="+o.timeout.String(),
		"--focus="+o.focus, "--skip="+strings.Join(patterns, "|"), "--output-dir="+o.report, "--json-report="+resultsFile,
		filepath.Join(o.programs, "suite.test"), "--",
		"--kubeconfig="+kubeconfig, "--kubectl-path="+kubectl, "--provider=skeleton", "--disable-log-dump")
	// Given go on its PATH, ginkgo would ask it for a version, and so wait for a network.
	cmd.Env = []string{"PATH=" + filepath.Dir(kubectl), "HOME=" + os.TempDir(), "TMPDIR=" + os.TempDir(), "KUBE_TEST_REPO_LIST=" + registries}
	cmd.Stdout, cmd.Stderr = log, log
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("ginkgo: %w; see %s", err, log.Name())
	}
	return nil
}
