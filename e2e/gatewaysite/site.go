// Package gatewaysite builds, inside package machine's namespaces, the networks that the
// gateway joins. Each part starts when it is first asked for, and lasts as long as the machine.
//
//	home     The machine itself: the API server, the registry, kube-proxy, CoreDNS, and the
//	         ordinary node HomeNode, which runs deploy/kubernetes/gateway.yaml.
//	NAT      A host behind a router. Nothing connects inward, and from inside only the home
//	         API server and the registry answer. There may be many.
//	remote   A second cluster with home's pod and Service ranges. Only its API server takes
//	         connections, and its pods reach nothing outside but the registry.
//
// A suite of tests:
//
//	var site = &gatewaysite.Site{Module: ".."}
//
//	func TestMain(m *testing.M) {
//		// First site.Install and gatewaysite.Check, as with package machine. Then:
//		os.Exit(machine.Run(func(images *registry.Registry) int { return site.Main(m, images) }))
//	}
//
//	func TestSomething(t *testing.T) {
//		n := site.NewClusterNode(t) // Or NewContainerNode, or NewNode for any other provider.
//		n.Start()
//		n.StartPostgres("db", "true")
//		n.Output(n.Pod("client", gatewaysite.Query("db")))
//	}
//
// A program with no tests calls Install, and then inside the machine Configure, controlplane.Start,
// Attach, and any of StartHome, StartGateway, StartRemote and NewNAT.
package gatewaysite

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vkubelet/vkubelet/e2e/agent"
	"github.com/vkubelet/vkubelet/e2e/controlplane"
	"github.com/vkubelet/vkubelet/e2e/machine"
	"github.com/vkubelet/vkubelet/e2e/registry"
	"github.com/vkubelet/vkubelet/e2e/tools"
	"github.com/vkubelet/vkubelet/provider/providertest/isolate"
)

const (
	// RegistryAddress serves plain HTTP to every network.
	RegistryAddress = machine.IP + ":5000"
	// HomeNode is the name of the home cluster's ordinary node. As an address, it needs no look-up.
	HomeNode = machine.IP

	startTimeout = 3 * time.Minute
)

// Site is all the networks. Its methods may be called at once, after Attach.
type Site struct {
	// Module is the path to the e2e folder.
	Module string
	// Stock makes HomeNode a kubelet with containerd, in place of a container node.
	Stock bool
	// Strict has the API server verify kubelets' certificates, and prefer a Node's host name.
	// The site then approves every request for a serving certificate.
	Strict bool
	// APIServerFlags are added to the home API server's.
	APIServerFlags []string

	// Home is the home cluster's control plane, and Dir has a folder with the logs of each part. Attach sets them.
	Home *controlplane.ControlPlane
	Dir  string

	programs programs
	binary   string
	images   *registry.Registry
	nats     atomic.Int32

	home, gateway, remoteCluster, vkubeletImage, postgresImage once
	remote                                                     *Remote
}

type programs struct {
	controlPlane                 tools.Paths
	stock                        tools.StockNode
	kubeProxy, coreDNS, postgres string
}

// once runs a start a single time, and gives every caller its outcome.
type once struct {
	once sync.Once
	err  error
}

// do outlives the first caller's context, since others share the outcome.
func (o *once) do(ctx context.Context, start func(context.Context) error) error {
	o.once.Do(func() {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), startTimeout)
		defer cancel()
		o.err = start(ctx)
	})
	return o.err
}

// Install fetches the programs. Call it before machine.Run, since there is no way out from inside.
func (s *Site) Install(ctx context.Context) error {
	modules := filepath.Join(s.Module, "tools")
	if err := machine.Install(modules); err != nil || isolate.Possible() != nil {
		return err
	}
	var errs [5]error
	s.programs.controlPlane, errs[0] = tools.Install(ctx, modules, os.Stderr)
	s.programs.kubeProxy, errs[1] = tools.InstallKubeProxy(ctx, modules, os.Stderr)
	s.programs.coreDNS, errs[2] = tools.InstallCoreDNS(ctx, os.Stderr)
	s.programs.postgres, errs[3] = tools.InstallPostgreSQL(ctx, os.Stderr)
	if s.Stock {
		s.programs.stock, errs[4] = tools.InstallStockNode(ctx, os.Stderr)
	}
	return errors.Join(errs[:]...)
}

// Check says, after Install, why there can be no site here.
func Check() error {
	if err := tools.CheckContainers("crun", "busybox", "ip", "nft", "nsenter"); err != nil {
		return err
	}
	// Without it, a pod's connection to a Service on its own node gets no answer.
	if _, err := os.Stat("/proc/sys/net/bridge"); err != nil {
		return errors.New("load the kernel's module br_netfilter")
	}
	return nil
}

// Configure turns the options of a control plane into those of the home cluster's.
func (s *Site) Configure(opts *controlplane.Options) {
	opts.Tools, opts.IP, opts.DefaultAddressOrder = s.programs.controlPlane, machine.IP, s.Strict
	// Pods reach the API server through its Service.
	opts.APIServerFlags = slices.Concat(opts.APIServerFlags, []string{"--endpoint-reconciler-type=lease"}, s.APIServerFlags)
	if s.Strict {
		opts.APIServerFlags = append(opts.APIServerFlags, "--kubelet-certificate-authority=server-ca.crt")
	}
}

// Attach gives the site its home control plane, the machine's registry, and the path of the vkubelet binary.
func (s *Site) Attach(home *controlplane.ControlPlane, images *registry.Registry, binary string) (err error) {
	s.Home, s.images = home, images
	if s.binary, err = filepath.Abs(binary); err != nil {
		return err
	}
	if s.Dir, err = agent.TempDir("gateway-site-"); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", RegistryAddress)
	if err != nil {
		return err
	}
	go func() { _ = http.Serve(listener, images) }() // Until the program ends.
	if s.Strict {
		go approveServingRequests(home.Client)
	}
	return s.pushBusybox()
}

func (s *Site) manifest(name string) string {
	return filepath.Join(s.Module, "..", "deploy", "kubernetes", name)
}

// apply is kubectl apply, as the administrator.
func (s *Site) apply(ctx context.Context, cluster *controlplane.ControlPlane, manifest string) error {
	cmd := exec.CommandContext(ctx, s.programs.controlPlane.Kubectl, "apply", "--server-side", "--validate=strict", "--warnings-as-errors", "--filename=-")
	cmd.Env, cmd.Stdin = []string{"KUBECONFIG=" + cluster.Kubeconfig, "HOME=" + s.Dir}, strings.NewReader(manifest)
	return run(cmd)
}

func run(cmd *exec.Cmd) error {
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", filepath.Base(cmd.Path), err, output)
	}
	return nil
}
