// Package controlplane runs a real, throwaway Kubernetes control plane on loopback,
// as any user: etcd, the API server, the scheduler and the controller manager.
package controlplane

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/vkubelet/vkubelet/e2e/child"
	"github.com/vkubelet/vkubelet/e2e/tools"
)

const (
	loopback = "127.0.0.1"
	// serviceIP is that of the Service default/kubernetes.
	serviceIP    = "10.96.0.1"
	startTimeout = 3 * time.Minute
)

// Options says how to run a control plane.
type Options struct {
	Tools tools.Paths
	// Dir is made, private, for keys, data and logs. The caller removes it.
	Dir string
	// IP is where the API server listens, for pods that cannot reach loopback. It
	// belongs in a network namespace of the caller's own. Nodes then get pod CIDRs.
	IP string
	// Netns is the path of the network namespace that has IP; empty means the caller's.
	Netns string
	// DefaultAddressOrder has the API server prefer a Node's host name, as it does unless told otherwise.
	DefaultAddressOrder bool
	// DualStack gives pods and Services an IPv6 range after the IPv4 one.
	DualStack bool
	// APIServerFlags are added to the usual ones.
	APIServerFlags []string
	// LikeK3s gives servers an authority apart from clients', has the API server
	// verify kubelets against it, and turns anonymous access off.
	LikeK3s bool
}

// ControlPlane is a running control plane. Its Start and Stop methods must not overlap.
type ControlPlane struct {
	// Address is the API server's host and port.
	Address string
	// CA signs the certificates of clients, and ServerCA those of servers. They are
	// the same unless LikeK3s.
	CA, ServerCA *Authority
	// Client and the file Kubeconfig act as Admin.
	Client     kubernetes.Interface
	Kubeconfig string

	opts    Options
	etcdURL string

	etcd, apiServer, scheduler, controllers *child.Process
}

// Start returns once pods can be created in the default namespace. After an error
// nothing is left running.
func Start(ctx context.Context, opts Options) (*ControlPlane, error) {
	c := &ControlPlane{opts: opts}
	if err := c.start(ctx); err != nil {
		c.Stop()
		return nil, err
	}
	return c, nil
}

func (c *ControlPlane) start(ctx context.Context) error {
	addresses, err := freeAddresses(3)
	if err != nil {
		return err
	}
	c.Address, c.etcdURL = addresses[0], "https://"+addresses[1]
	if c.opts.IP != "" {
		c.Address = net.JoinHostPort(c.opts.IP, "6443")
	}
	if err := c.prepare(); err != nil {
		return err
	}
	if err := c.startEtcd("https://" + addresses[2]); err != nil {
		return err
	}
	if err := c.StartAPIServer(ctx); err != nil {
		return err
	}
	return c.startControllers(ctx)
}

func (c *ControlPlane) prepare() (err error) {
	if err := os.MkdirAll(c.opts.Dir, 0o700); err != nil {
		return err
	}
	if c.CA, err = NewAuthority("cluster-ca"); err != nil {
		return err
	}
	if c.ServerCA = c.CA; c.opts.LikeK3s {
		if c.ServerCA, err = NewAuthority("server-ca"); err != nil {
			return err
		}
	}
	if err := c.writeKeys(); err != nil {
		return err
	}
	admin, err := c.Config(Admin())
	if err != nil {
		return err
	}
	if c.Client, err = kubernetes.NewForConfig(admin); err != nil {
		return err
	}
	c.Kubeconfig = c.path("admin.kubeconfig")
	return WriteKubeconfig(c.Kubeconfig, admin)
}

func (c *ControlPlane) startEtcd(peerURL string) (err error) {
	c.etcd, err = c.run(c.opts.Tools.Etcd,
		"--data-dir=etcd", "--unsafe-no-fsync", "--log-level=warn",
		"--listen-client-urls="+c.etcdURL, "--advertise-client-urls="+c.etcdURL,
		"--client-cert-auth", "--trusted-ca-file=etcd-ca.crt", "--cert-file=etcd.crt", "--key-file=etcd.key",
		"--listen-peer-urls="+peerURL, "--initial-advertise-peer-urls="+peerURL, "--initial-cluster=default="+peerURL,
		"--peer-client-cert-auth", "--peer-trusted-ca-file=etcd-ca.crt", "--peer-cert-file=etcd.crt", "--peer-key-file=etcd.key",
	)
	return err
}

// StartAPIServer undoes StopAPIServer, and waits until the server is ready.
func (c *ControlPlane) StartAPIServer(ctx context.Context) error {
	host, port, err := net.SplitHostPort(c.Address)
	if err != nil {
		return err
	}
	flags := []string{
		"--etcd-servers=" + c.etcdURL, "--etcd-cafile=etcd-ca.crt", "--etcd-certfile=etcd.crt", "--etcd-keyfile=etcd.key",
		"--bind-address=" + host, "--secure-port=" + port, "--advertise-address=" + host,
		// Endpoints may not hold a loopback address.
		"--endpoint-reconciler-type=none",
		"--service-cluster-ip-range=" + c.ranges("10.96.0.0/16", "fd00:96::/112"), "--allow-privileged",
		"--authorization-mode=Node,RBAC", "--enable-admission-plugins=NodeRestriction", "--enable-bootstrap-token-auth",
		"--client-ca-file=ca.crt", "--tls-cert-file=apiserver.crt", "--tls-private-key-file=apiserver.key",
		"--kubelet-client-certificate=kubelet-client.crt", "--kubelet-client-key=kubelet-client.key",
		"--service-account-key-file=tokens.key", "--service-account-signing-key-file=tokens.key",
		"--service-account-issuer=https://kubernetes.default.svc",
		"--feature-gates=ImageVolume=true,EnvFiles=true",
		// Tokens last as long as was asked, rather than a year.
		"--service-account-extend-token-expiration=false",
	}
	if !c.opts.DefaultAddressOrder {
		flags = append(flags, "--kubelet-preferred-address-types=InternalIP")
	}
	if c.opts.LikeK3s {
		flags = append(flags, "--anonymous-auth=false", "--kubelet-certificate-authority=server-ca.crt")
	}
	if c.apiServer, err = c.run(c.opts.Tools.APIServer, append(flags, c.opts.APIServerFlags...)...); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return c.apiServer.Await(ctx, func(ctx context.Context) error {
		return c.Client.Discovery().RESTClient().Get().AbsPath("/readyz").Do(ctx).Error()
	})
}

func (c *ControlPlane) startControllers(ctx context.Context) (err error) {
	common := []string{
		"--kubeconfig=" + c.Kubeconfig, "--leader-elect=false", "--secure-port=0",
		"--kube-api-qps=1000", "--kube-api-burst=2000",
	}
	if c.scheduler, err = c.run(c.opts.Tools.Scheduler, common...); err != nil {
		return err
	}
	if c.opts.IP != "" {
		common = append(common, "--allocate-node-cidrs", "--cluster-cidr="+c.ClusterCIDR())
	}
	c.controllers, err = c.run(c.opts.Tools.ControllerManager, append(common,
		"--root-ca-file=server-ca.crt", "--service-account-private-key-file=tokens.key", "--controllers=*,bootstrapsigner",
		"--cluster-signing-kubelet-client-cert-file=ca.crt", "--cluster-signing-kubelet-client-key-file=ca.key",
		"--cluster-signing-kubelet-serving-cert-file=server-ca.crt", "--cluster-signing-kubelet-serving-key-file=server-ca.key",
		// A claim may wait for the next round to be bound.
		"--pvclaimbinder-sync-period=1s",
		// The default folder is under /usr, and would be created.
		"--flex-volume-plugin-dir=volume-plugins",
	)...)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, startTimeout)
	defer cancel()
	return c.controllers.Await(ctx, func(ctx context.Context) error {
		return c.CheckNamespace(ctx, metav1.NamespaceDefault)
	})
}

// ClusterCIDR is what the nodes' pod CIDRs are cut from, as a flag's value.
func (c *ControlPlane) ClusterCIDR() string { return c.ranges("10.244.0.0/16", "fd00:244::/56") }

func (c *ControlPlane) ranges(ipv4, ipv6 string) string {
	if c.opts.DualStack {
		return ipv4 + "," + ipv6
	}
	return ipv4
}

// CheckNamespace returns nil once the controllers have given a namespace what its pods need.
func (c *ControlPlane) CheckNamespace(ctx context.Context, name string) error {
	if _, err := c.Client.CoreV1().ServiceAccounts(name).Get(ctx, "default", metav1.GetOptions{}); err != nil {
		return err
	}
	_, err := c.Client.CoreV1().ConfigMaps(name).Get(ctx, "kube-root-ca.crt", metav1.GetOptions{})
	return err
}

// StopAPIServer ends the API server at once, as a crash would. etcd keeps the data.
func (c *ControlPlane) StopAPIServer() { kill(c.apiServer) }

// StopControllers ends the scheduler and the controller manager, so that nothing
// replaces a deleted pod.
func (c *ControlPlane) StopControllers() { kill(c.scheduler, c.controllers) }

// RestartControllers spares them the long back-off that follows an outage of the API server.
func (c *ControlPlane) RestartControllers(ctx context.Context) error {
	c.StopControllers()
	return c.startControllers(ctx)
}

// Stop ends every program. There is no data worth a graceful shutdown.
func (c *ControlPlane) Stop() { kill(c.scheduler, c.controllers, c.apiServer, c.etcd) }

func kill(processes ...*child.Process) {
	for _, p := range processes {
		if p != nil {
			p.Kill()
		}
	}
}

func (c *ControlPlane) run(program string, flags ...string) (*child.Process, error) {
	cmd := child.CommandIn(c.opts.Netns, program, flags...)
	cmd.Dir = c.opts.Dir
	// The caller's ETCD_* and proxy variables must not reach the programs.
	cmd.Env = []string{"HOME=" + c.opts.Dir}
	return child.Start(cmd, c.path(filepath.Base(program)+".log"))
}

func (c *ControlPlane) path(name string) string { return filepath.Join(c.opts.Dir, name) }

func freeAddresses(count int) ([]string, error) {
	var addresses []string
	for range count {
		listener, err := net.Listen("tcp", net.JoinHostPort(loopback, "0"))
		if err != nil {
			return nil, err
		}
		defer listener.Close() // Held until the last is chosen, so that they differ.
		addresses = append(addresses, listener.Addr().String())
	}
	return addresses, nil
}
