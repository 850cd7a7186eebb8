// Demo starts a local control plane and a vkubelet node, and runs workloads
// on it. `make demo` builds and runs it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const stepTimeout = 2 * time.Minute

type demo struct {
	provider             string
	binary, web, modules string
	once                 bool

	dir     string
	tools   tools.Paths
	cluster *controlplane.ControlPlane
	node    *agent.Agent
	process *child.Process
}

func main() {
	var d demo
	flag.StringVar(&d.provider, "provider", "process", "process, container or slurm")
	flag.StringVar(&d.web, "web", "bin/web", "the static server for the demo's image")
	flag.StringVar(&d.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&d.modules, "tools", "e2e/tools", "the folder of the modules that pin the control plane")
	flag.BoolVar(&d.once, "once", false, "exit after showing the output")
	flag.Parse()
	switch d.provider {
	case "process":
		os.Exit(d.play(script{steps: []step{d.runJob, d.runDeployment}, suggest: d.suggestForProcesses}))
	case "container":
		os.Exit(d.playOnOwnMachine())
	case "slurm":
		os.Exit(d.playOnSlurm())
	default:
		os.Exit(fail(fmt.Errorf("there is no demo of %q: set PROVIDER to process, container or slurm", d.provider)))
	}
}

// script is what differs between the providers' demos.
type script struct {
	// ip is the API server's, and env holds the agent's settings.
	ip  string
	env []string
	// user runs the agent; nil means the caller.
	user *syscall.Credential
	// steps run once the Node is Ready.
	steps   []step
	suggest func() error
}

type step = func(context.Context) error

// play returns the exit code.
func (d *demo) play(s script) int {
	// The signals stay caught to the end: a second Ctrl-C must not cut the clean-up short.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err := d.run(ctx, s)
	if ctx.Err() != nil {
		err = nil
	}
	err = errors.Join(err, d.cleanUp())
	stop()
	if err != nil {
		return fail(err)
	}
	return 0
}

func fail(err error) int {
	fmt.Fprintln(os.Stderr, "demo:", err)
	return 1
}

func (d *demo) run(ctx context.Context, s script) (err error) {
	if d.tools, err = tools.Install(ctx, d.modules, os.Stderr); err != nil {
		return err
	}
	if d.dir, err = agent.TempDir("vkubelet-demo-"); err != nil {
		return err
	}
	announce("Starting etcd, the API server, the scheduler and the controller manager")
	d.cluster, err = controlplane.Start(ctx, controlplane.Options{Tools: d.tools, Dir: filepath.Join(d.dir, "cluster"), IP: s.ip})
	if err != nil {
		return err
	}
	if err := d.startNode(ctx, s); err != nil {
		return err
	}
	for _, next := range s.steps {
		if err := next(ctx); err != nil {
			return err
		}
	}
	if d.once {
		return nil
	}
	announce("The cluster is yours. In another terminal:")
	if err := s.suggest(); err != nil {
		return err
	}
	fmt.Println("Press Ctrl-C to stop everything and clean up.")
	select {
	case <-ctx.Done():
		return nil
	case <-d.process.Done():
		return fmt.Errorf("vkubelet ended; its last output:\n%s", child.Tail(d.node.Log(), 20))
	}
}

func (d *demo) startNode(ctx context.Context, s script) error {
	announce("Starting vkubelet with the " + d.provider + " provider")
	binary, err := filepath.Abs(d.binary)
	if err != nil {
		return err
	}
	d.node = &agent.Agent{
		Binary: binary, Name: "demo", Dir: d.dir, FirstUID: agent.RandomFirstUID(),
		Env: append(s.env, "VKUBELET_DISABLE_TAINT=true"), User: s.user,
	}
	config, err := d.cluster.Config(controlplane.Node(d.node.Name))
	if err != nil {
		return err
	}
	if err := controlplane.WriteKubeconfig(d.node.Kubeconfig(), config); err != nil {
		return err
	}
	if err := d.node.GiveToUser(); err != nil {
		return err
	}
	if d.process, err = d.node.Start(); err != nil {
		return err
	}
	if err := d.await(ctx, func(ctx context.Context) error { return d.node.CheckReady(ctx, d.cluster.Client) }); err != nil {
		return err
	}
	fmt.Printf("Node %s is Ready.\n", d.node.Name)
	return nil
}

func (d *demo) suggestForProcesses() error {
	fmt.Printf(`
  export KUBECONFIG='%s'
  export PATH='%s':"$PATH"

  kubectl get nodes,pods -o wide
  kubectl logs -f deployment/clock
  kubectl exec -it deployment/clock -- sh
  kubectl scale deployment/clock --replicas=5
  kubectl run hi --image=none --restart=Never --command -- echo hi

Pods are processes on this machine. vkubelet's log is %s.
`, d.cluster.Kubeconfig, filepath.Dir(d.tools.Kubectl), d.node.Log())
	return nil
}

// cleanUp undoes as much as run got done.
func (d *demo) cleanUp() error {
	if d.dir == "" {
		return nil
	}
	announce("Cleaning up")
	if isolate.Inside() {
		return nil // All of it ends with the namespaces.
	}
	var errs []error
	if d.process != nil {
		// Pods outlive their agent, so they go first.
		d.cluster.StopControllers()
		errs = append(errs, d.await(context.Background(), func(ctx context.Context) error {
			return d.node.DeletePods(ctx, d.cluster.Client)
		}))
		d.process.Stop(15 * time.Second)
		errs = append(errs, d.node.Sweep(20*time.Second))
	}
	if d.cluster != nil {
		d.cluster.Stop()
	}
	return errors.Join(append(errs, os.RemoveAll(d.dir))...)
}

func (d *demo) await(ctx context.Context, ready func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return d.process.Await(ctx, ready)
}

func announce(title string) { fmt.Printf("\n==> %s\n", title) }
