// Conformance runs Kubernetes' own node tests against a container node, in namespaces
// of its own. `make conformance` builds and runs it.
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

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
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
	focus, runtime                    string
	procs                             int
	timeout                           time.Duration
}

func main() {
	var o options
	flag.StringVar(&o.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&o.modules, "tools", "e2e/tools", "the folder of the modules that pin the control plane")
	flag.StringVar(&o.programs, "programs", "bin/conformance", "the folder with suite.test, ginkgo and agnhost")
	flag.StringVar(&o.report, "report", "bin/conformance/report", "the folder for logs and results")
	flag.StringVar(&o.focus, "focus", "NodeConformance", "a regular expression on the names of the tests to run")
	flag.StringVar(&o.runtime, "runtime", "crun", "the OCI runtime: crun or runc")
	flag.IntVar(&o.procs, "procs", 16, "how many tests run at once")
	flag.DurationVar(&o.timeout, "timeout", 25*time.Minute, "how long all the tests may take")
	checkOnly := flag.Bool("check", false, "only check that the host has what it takes")
	flag.Parse()

	if err := machine.Install(o.modules); err != nil {
		os.Exit(exitCode(err))
	}
	if why := tools.CheckContainers(append(hostPrograms(), o.runtime)...); why != nil || *checkOnly {
		os.Exit(exitCode(why))
	}
	os.Exit(machine.Run(func(images *registry.Registry) int {
		ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
		defer stop()
		return exitCode(o.run(ctx, images))
	}))
}

func exitCode(err error) int {
	if err == nil {
		return 0
	}
	fmt.Fprintln(os.Stderr, "conformance:", err)
	return 1
}

// run stops nothing that it starts: all of it ends with the namespaces.
func (o options) run(ctx context.Context, images *registry.Registry) (err error) {
	for _, path := range []*string{&o.binary, &o.programs, &o.report} {
		if *path, err = filepath.Abs(*path); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(o.report, 0o755); err != nil {
		return err
	}
	for _, name := range []string{resultsFile, suiteLog, agentLog} {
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
	if err := o.startNode(ctx, cluster); err != nil {
		return err
	}
	suiteErr := o.runSuite(ctx, cluster.Kubeconfig, installed.Kubectl, images.Host)
	return errors.Join(summarise(filepath.Join(o.report, resultsFile)), suiteErr)
}

func (o options) startNode(ctx context.Context, cluster *controlplane.ControlPlane) error {
	node := &agent.Agent{
		Binary: o.binary, Name: "conformance", Dir: os.TempDir(), FirstUID: agent.RandomFirstUID(),
		Env: append(machine.AgentEnv(), "VKUBELET_DISABLE_TAINT=true", "KUBELET_PORT=10250", "VKUBELET_OCI_RUNTIME="+o.runtime),
	}
	config, err := cluster.Config(controlplane.Node(node.Name))
	if err != nil {
		return err
	}
	if err := errors.Join(
		controlplane.WriteKubeconfig(node.Kubeconfig(), config), os.Symlink(filepath.Join(o.report, agentLog), node.Log()),
	); err != nil {
		return err
	}
	process, err := node.Start()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	if err := process.Await(ctx, func(ctx context.Context) error { return node.CheckReady(ctx, cluster.Client) }); err != nil {
		return err
	}
	object, err := cluster.Client.CoreV1().Nodes().Get(ctx, node.Name, metav1.GetOptions{})
	if err != nil {
		return err
	}
	reported := object.Status.NodeInfo.ContainerRuntimeVersion
	if !strings.HasPrefix(reported, o.runtime+"://") {
		return fmt.Errorf("the Node reports the runtime %s, and not %s", reported, o.runtime)
	}
	fmt.Printf("The Node is Ready, with %s.\n", reported)
	return nil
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
