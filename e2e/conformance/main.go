// Conformance runs Kubernetes' own node tests against a container, cluster or slurm node, and its
// network tests against two container nodes, in namespaces of its own. `make conformance` builds and runs it.
package main

import (
	"cmp"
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

	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/slurmsite"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

type options struct {
	binary, modules, programs, report string
	manifest                          string
	provider, part, focus, runtime    string
	host                              string
	stock                             bool
	procs                             int
	timeout                           time.Duration

	// features is what chooseFeatures returned.
	features []string
}

// programs are those that a part needs.
type programs struct {
	controlPlane tools.Paths
	stock        tools.StockNode
	addOns       addOnPrograms
}

func main() {
	var o options
	flag.StringVar(&o.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&o.modules, "tools", "e2e/tools", "the folder of the modules that pin the control plane")
	flag.StringVar(&o.manifest, "remote-manifest", "deploy/kubernetes/remote.yaml", "what the cluster provider needs in the remote cluster")
	flag.StringVar(&o.programs, "programs", "bin/conformance", "the folder with suite.test, ginkgo and agnhost")
	flag.StringVar(&o.report, "report", "bin/conformance/report", "the folder for logs and results")
	flag.StringVar(&o.provider, "provider", containerProvider, "the provider under test: container, slurm, or cluster with a kubelet as the remote node")
	flag.StringVar(&o.part, "part", "", "the tests to run: node or network; by default both for the container provider with no focus, else node")
	flag.StringVar(&o.focus, "focus", "", "a regular expression on the names of the part's tests to run, in place of its conformance tests")
	flag.BoolVar(&o.stock, "stock", false, "run the network part on kubelets with containerd, to compare")
	flag.StringVar(&o.host, "host", "", "be the network part's host that has this folder; the runner sets it for its children")
	flag.StringVar(&o.runtime, "runtime", "crun", "the OCI runtime: crun or runc")
	flag.IntVar(&o.procs, "procs", 0, "how many tests run at once; by default 16 in the node part, and 8 in the network part")
	flag.DurationVar(&o.timeout, "timeout", 25*time.Minute, "how long a part's tests may take")
	checkOnly := flag.Bool("check", false, "only check that the host has what it takes")
	flag.Parse()

	parts, err := o.parts()
	if err != nil {
		os.Exit(exitCode(err))
	}
	if len(parts) > 1 {
		os.Exit(runEach(parts))
	}
	o.part = parts[0]
	installed, err := o.install()
	if err != nil || *checkOnly {
		os.Exit(exitCode(err))
	}
	if o.host != "" {
		os.Exit(isolate.Run(func() int { return exitCode(o.serveAsHost(installed)) }))
	}
	run := func(images *registry.Registry) int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return exitCode(o.run(ctx, images, installed))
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

// install must first run outside the namespaces, where there is a network.
func (o options) install() (p programs, err error) {
	ctx := context.Background()
	if err := o.prepareHost(); err != nil {
		return p, err
	}
	if p.controlPlane, err = tools.Install(ctx, o.modules, os.Stderr); err != nil {
		return p, err
	}
	if o.part == networkPart {
		if p.addOns, err = installAddOns(ctx, o.modules); err != nil {
			return p, err
		}
	}
	if o.provider == clusterProvider || o.stock {
		p.stock, err = tools.InstallStockNode(ctx, os.Stderr)
	}
	return p, err
}

func (o options) prepareHost() error {
	switch o.provider {
	case slurmProvider:
		if err := slurmsite.Install(o.modules); err != nil {
			return err
		}
		return slurmsite.Check(hostPrograms()...)
	case containerProvider, clusterProvider:
		if err := machine.Install(o.modules); err != nil {
			return err
		}
		return tools.CheckContainers(append(hostPrograms(), o.runtime)...)
	}
	return fmt.Errorf("the provider is %s, %s or %s, and not %q", containerProvider, clusterProvider, slurmProvider, o.provider)
}

// run stops nothing that it starts: all of it ends with the namespaces.
func (o options) run(ctx context.Context, images *registry.Registry, installed programs) error {
	if err := o.resolvePaths(); err != nil {
		return err
	}
	if err := clearReport(o.report); err != nil {
		return err
	}
	fmt.Println("Building stand-ins for the tests' images, and starting a cluster.")
	if o.part == networkPart {
		return o.runNetworkPart(ctx, images, installed)
	}
	return o.runNodePart(ctx, images, installed)
}

// resolvePaths also gives the part a folder of its own for its report.
func (o *options) resolvePaths() (err error) {
	o.report = filepath.Join(o.report, o.part)
	for _, path := range []*string{&o.binary, &o.programs, &o.report} {
		if *path, err = filepath.Abs(*path); err != nil {
			return err
		}
	}
	return nil
}

// test runs the part's tests, and judges their results.
func (o options) test(ctx context.Context, kubeconfig, kubectl, registryHost string) error {
	suiteErr := o.runSuite(ctx, kubeconfig, kubectl, registryHost)
	results, err := readResults(filepath.Join(o.report, resultsFile))
	if err != nil {
		return errors.Join(suiteErr, err)
	}
	// Ginkgo fails for the known failures too.
	if results.anyFailed() {
		suiteErr = nil
	}
	featuresErr := results.judgeFeatures(os.Stdout, o.features)
	return errors.Join(results.judge(os.Stdout, knownFailures(o.provider)), featuresErr, suiteErr)
}

func (o options) runSuite(ctx context.Context, kubeconfig, kubectl, registryHost string) error {
	tests := o.selection()
	var patterns []string
	for _, s := range tests.skips {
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
	fmt.Printf("Running the tests that match %s. The logs are in %s.\n", tests.focus, o.report)
	cmd := exec.CommandContext(ctx, filepath.Join(o.programs, "ginkgo"),
		"--no-color", fmt.Sprint("--procs=", cmp.Or(o.procs, tests.procs)), "--timeout="+o.timeout.String(),
		"--focus-file="+tests.files, "--focus="+tests.focus, "--skip="+strings.Join(patterns, "|"),
		"--output-dir="+o.report, "--json-report="+resultsFile,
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
