// Demo starts a local control plane and a vkubelet node, and runs a Job and a
// Deployment on it. `make demo` builds and runs it.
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
)

const stepTimeout = 2 * time.Minute

type demo struct {
	binary, modules string
	once            bool

	dir     string
	tools   tools.Paths
	cluster *controlplane.ControlPlane
	node    *agent.Agent
	process *child.Process
}

func main() {
	var d demo
	flag.StringVar(&d.binary, "vkubelet", "./vkubelet", "the built binary")
	flag.StringVar(&d.modules, "tools", "e2e/tools", "the folder of the modules that pin the control plane")
	flag.BoolVar(&d.once, "once", false, "exit after showing the output")
	flag.Parse()

	// The signals stay caught to the end: a second Ctrl-C must not cut the clean-up short.
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	err := d.run(ctx)
	if ctx.Err() != nil {
		err = nil
	}
	err = errors.Join(err, d.cleanUp())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "demo:", err)
		os.Exit(1)
	}
}

func (d *demo) run(ctx context.Context) (err error) {
	if d.tools, err = tools.Install(ctx, d.modules, os.Stderr); err != nil {
		return err
	}
	if d.dir, err = agent.TempDir("vkubelet-demo-"); err != nil {
		return err
	}
	step("Starting etcd, the API server, the scheduler and the controller manager")
	d.cluster, err = controlplane.Start(ctx, controlplane.Options{Tools: d.tools, Dir: filepath.Join(d.dir, "cluster")})
	if err != nil {
		return err
	}
	for _, next := range []func(context.Context) error{d.startNode, d.runJob, d.runDeployment} {
		if err := next(ctx); err != nil {
			return err
		}
	}
	if d.once {
		return nil
	}
	d.suggest()
	select {
	case <-ctx.Done():
		return nil
	case <-d.process.Done():
		return fmt.Errorf("vkubelet ended; its last output:\n%s", child.Tail(d.node.Log(), 20))
	}
}

func (d *demo) startNode(ctx context.Context) error {
	step("Starting vkubelet with the process provider")
	binary, err := filepath.Abs(d.binary)
	if err != nil {
		return err
	}
	d.node = &agent.Agent{
		Binary: binary, Name: "demo", Dir: d.dir, FirstUID: agent.RandomFirstUID(),
		Env: []string{"VKUBELET_DISABLE_TAINT=true"},
	}
	config, err := d.cluster.Config(controlplane.Node(d.node.Name))
	if err != nil {
		return err
	}
	if err := controlplane.WriteKubeconfig(d.node.Kubeconfig(), config); err != nil {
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

func (d *demo) suggest() {
	step("The cluster is yours. In another terminal:")
	fmt.Printf(`
  export KUBECONFIG='%s'
  export PATH='%s':"$PATH"

  kubectl get nodes,pods -o wide
  kubectl logs -f deployment/clock
  kubectl exec -it deployment/clock -- sh
  kubectl scale deployment/clock --replicas=5
  kubectl run hi --image=none --restart=Never --command -- echo hi

Pods are processes on this machine. vkubelet's log is %s.
Press Ctrl-C to stop everything and clean up.
`, d.cluster.Kubeconfig, filepath.Dir(d.tools.Kubectl), d.node.Log())
}

// cleanUp undoes as much as run got done.
func (d *demo) cleanUp() error {
	if d.dir == "" {
		return nil
	}
	step("Cleaning up")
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

func step(title string) { fmt.Printf("\n==> %s\n", title) }
