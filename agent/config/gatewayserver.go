package config

import (
	"net"
	"net/netip"
	"strconv"

	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/kube"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
	"github.com/vkubelet/vkubelet/kube/gateway/server"
	"github.com/vkubelet/vkubelet/kube/gateway/services"
	"github.com/vkubelet/vkubelet/provider/setting"
)

// GatewayServer holds the settings of the gateway command, which reads none of the agent's.
type GatewayServer struct {
	Namespace      string            `section:"The gateway command" env:"VKUBELET_GATEWAY_NAMESPACE" envDefault:"vkubelet-gateway" allowed:"the name of a namespace" doc:"Where the gateway's pod, Service and Lease are."`
	PodName        string            `env:"VKUBELET_GATEWAY_POD_NAME,required" allowed:"the name of a pod" doc:"The gateway's own pod, to which agents port-forward."`
	PodIPs         setting.Addresses `env:"VKUBELET_GATEWAY_POD_IPS,required" allowed:"an IP address, or one of each family joined by a comma" doc:"That pod's addresses, at which the gateway listens."`
	NodeName       string            `env:"VKUBELET_GATEWAY_NODE_NAME" allowed:"the name of a Node" doc:"That pod's Node, which may not link to the gateway."`
	Address        netip.Addr        `env:"VKUBELET_GATEWAY_ADDRESS" default:"the cluster IP of the gateway's Service" doc:"The address that Nodes advertise for their kubelet API. The API server must reach the Service's ports there."`
	Port           int               `env:"VKUBELET_GATEWAY_PORT" envDefault:"10270" min:"1" max:"65535" doc:"The port at which agents link."`
	KubeletPorts   ports.Range       `env:"VKUBELET_GATEWAY_KUBELET_PORTS" envDefault:"11000-19999" allowed:"a range of ports, as FIRST-LAST" doc:"Each Node gets one of these for its kubelet API. A freed port rests for 10 minutes."`
	PodPorts       ports.Range       `env:"VKUBELET_GATEWAY_POD_PORTS" envDefault:"20000-32767" allowed:"a range of ports, as FIRST-LAST" doc:"Each port of an offloaded pod that a Service names gets one of these. A freed port rests for 10 minutes."`
	MaxConnections int               `env:"VKUBELET_GATEWAY_MAX_CONNECTIONS" envDefault:"4000" min:"32" max:"1000000" doc:"The most connections carried at once. Kubelet APIs have an eighth, and one node a quarter of that. Services have the rest: one node half of it, and one pod a quarter."`

	Kubeconfig  setting.PathList    `env:"KUBECONFIG" default:"the pod's service account" allowed:"the path of a kubeconfig, or several joined by colons" doc:"The API server and the gateway's credentials."`
	MetricsAddr setting.BindAddress `env:"VKUBELET_METRICS_ADDR" envDefault:":10255" allowed:"host:port, :port for the pod's addresses, or off" doc:"Where /healthz, /readyz and /metrics are served over plain HTTP. Every node can reach a port on the pod's loopback address."`
	LogLevel    LogLevel            `env:"VKUBELET_LOG_LEVEL" envDefault:"info" oneof:"trace,debug,info,warn,error" doc:"The least level logged; debug adds each link and connection that is refused."`
	LogFormat   string              `env:"VKUBELET_LOG_FORMAT" envDefault:"text" oneof:"text,json" doc:"The format of the lines on standard error."`

	Loader      *setting.Loader
	Credentials *kube.Credentials

	environ map[string]string
}

// LoadGatewayServer reads the gateway's settings and credentials. It returns the settings even with an *Error.
func LoadGatewayServer(environ map[string]string) (*GatewayServer, error) {
	g := declareGatewayServer(environ)
	g.Loader.Parse()
	for _, v := range g.Loader.Variables {
		if v.Missing() {
			g.Loader.Refuse(v.Name, "deploy/kubernetes/gateway.yaml takes it from the downward API")
		}
	}
	g.checkIdentity()
	g.checkPorts()
	var err error
	switch {
	case g.Loader.Failed("KUBECONFIG"):
	case len(g.Kubeconfig) == 0 && environ["KUBERNETES_SERVICE_HOST"] == "":
		g.Loader.Refuse("KUBECONFIG", "the gateway is not in a cluster")
	default:
		if g.Credentials, err = kube.LoadCredentials(g.Kubeconfig, ""); err != nil {
			g.Loader.Refuse("KUBECONFIG", "%w", err)
		}
	}
	if mistakes := g.Loader.Mistakes(); mistakes != nil {
		return g, &Error{mistakes}
	}
	return g, nil
}

func declareGatewayServer(environ map[string]string) *GatewayServer {
	g := &GatewayServer{Loader: setting.NewLoader(environ), environ: environ}
	if _, err := g.Loader.Declare("", g); err != nil {
		panic(err) // only a mistake in the tags above
	}
	return g
}

func (g *GatewayServer) checkIdentity() {
	if len(validation.IsDNS1123Label(g.Namespace)) > 0 {
		g.Loader.Refuse("VKUBELET_GATEWAY_NAMESPACE", "no namespace can have this name")
	}
	for variable, name := range map[string]string{"VKUBELET_GATEWAY_POD_NAME": g.PodName, "VKUBELET_GATEWAY_NODE_NAME": g.NodeName} {
		if name != "" && len(validation.IsDNS1123Subdomain(name)) > 0 {
			g.Loader.Refuse(variable, "no object can have this name")
		}
	}
	const podIPs = "VKUBELET_GATEWAY_POD_IPS"
	if len(g.PodIPs) == 0 {
		g.Loader.Refuse(podIPs, "it has no address")
	}
	families := map[bool]bool{}
	for _, ip := range g.podIPs() {
		if !ip.IsGlobalUnicast() {
			g.Loader.Refuse(podIPs, "an EndpointSlice cannot hold %s", ip)
		} else if families[ip.Is4()] {
			g.Loader.Refuse(podIPs, "it has two addresses of one family")
		}
		families[ip.Is4()] = true
	}
	if g.Address.IsUnspecified() || g.Address.IsMulticast() || g.Address.Zone() != "" {
		g.Loader.Refuse("VKUBELET_GATEWAY_ADDRESS", "a Node cannot advertise it")
	}
}

func (g *GatewayServer) checkPorts() {
	type use struct {
		variable string
		ports    ports.Range
	}
	one := func(port int) ports.Range { return ports.Range{First: int32(port), Last: int32(port)} }
	_, text, _ := net.SplitHostPort(string(g.MetricsAddr))
	metricsPort, _ := strconv.Atoi(text) // zero if it is off
	uses := []use{
		{"VKUBELET_METRICS_ADDR", one(metricsPort)}, {"VKUBELET_GATEWAY_PORT", one(g.Port)},
		{"VKUBELET_GATEWAY_KUBELET_PORTS", g.KubeletPorts}, {"VKUBELET_GATEWAY_POD_PORTS", g.PodPorts},
	}
	for i, later := range uses {
		for _, earlier := range uses[:i] {
			if !g.Loader.Failed(earlier.variable) && later.ports.Overlaps(earlier.ports) {
				g.Loader.Refuse(later.variable, "%s overlaps %s, which %s has", later.ports, earlier.ports, earlier.variable)
			}
		}
	}
}

func (g *GatewayServer) podIPs() (ips []netip.Addr) {
	for _, text := range g.PodIPs {
		ips = append(ips, netip.MustParseAddr(text))
	}
	return ips
}

// Settings returns the server's part.
func (g *GatewayServer) Settings() server.Settings {
	return server.Settings{
		Pod:     services.Pod{Namespace: g.Namespace, Name: g.PodName, Node: g.NodeName, IPs: g.podIPs()},
		Address: g.Address.Unmap(), LinkPort: int32(g.Port),
		KubeletPorts: g.KubeletPorts, PodPorts: g.PodPorts, MaxConnections: g.MaxConnections,
	}
}

// HealthAddresses are where MetricsAddr is bound. "All addresses" leaves out loopback, to which any node can port-forward.
func (g *GatewayServer) HealthAddresses() (addresses []string) {
	if g.MetricsAddr == "" {
		return nil
	}
	host, port, _ := net.SplitHostPort(string(g.MetricsAddr)) // its type has checked it
	if host != "" && !net.ParseIP(host).IsUnspecified() {
		return []string{string(g.MetricsAddr)}
	}
	for _, ip := range g.PodIPs {
		addresses = append(addresses, net.JoinHostPort(ip, port))
	}
	return addresses
}

// UnknownVariables finds the VKUBELET_ variables that the gateway does not have.
func (g *GatewayServer) UnknownVariables() []UnknownVariable {
	return unknownVariables(g.Loader.Variables, g.environ)
}
