package agent

import (
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/validation"
	certutil "k8s.io/client-go/util/cert"

	"github.com/vkubelet/vkubelet/kube"
)

// This file holds the checks and defaults that involve more than one value, or
// the host.

func (l *loader) checkProvider() {
	c := &l.config
	if c.Provider == "" {
		l.refuse("VKUBELET_PROVIDER", "it is required")
	}
	if c.Provider.onHost() && c.OS != "" && c.OS != runtime.GOOS {
		l.refuse("VKUBELET_OS", "the %s provider runs pods on this host, so it accepts only %s", c.Provider, runtime.GOOS)
	}
	if c.Namespace != "" && len(validation.IsDNS1123Label(c.Namespace)) > 0 {
		l.refuse("VKUBELET_NAMESPACE", "no namespace can have this name")
	}
	if c.ProcessPath == "" {
		c.ProcessPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
		if runtime.GOOS == "darwin" {
			c.ProcessPath = "/opt/homebrew/bin:" + c.ProcessPath
		}
	}
}

func (l *loader) checkNode() {
	c := &l.config
	switch {
	case c.NodeName != "":
	case c.Provider.onHost():
		var err error
		if c.NodeName, err = os.Hostname(); err != nil {
			l.refuse("VKUBELET_NODE_NAME", "the host's name is unknown: %w", err)
		}
	default:
		c.NodeName = "virtual-kubelet"
	}
	c.NodeName = strings.ToLower(c.NodeName)
	// The name is also the value of the hostname label.
	if len(validation.IsDNS1123Subdomain(c.NodeName)) > 0 || len(c.NodeName) > validation.LabelValueMaxLength {
		l.refuse("VKUBELET_NODE_NAME", "%s cannot name a Node", show(c.NodeName))
	}

	if c.NodeCount > 1 {
		l.checkNodeCount()
	}

	l.checkNodeIPs()
	if len(validation.IsQualifiedName(c.TaintKey)) > 0 && l.setting("VKUBELET_TAINT_KEY").value != "" {
		l.refuse("VKUBELET_TAINT_KEY", "not a valid key")
	}
	if c.TaintValue == "" {
		c.TaintValue = LabelValue(c.Provider)
	}

	if _, ok := c.NodeLabels[v1.LabelOSStable]; ok {
		l.refuse("VKUBELET_NODE_LABELS", "%s is set through VKUBELET_OS", v1.LabelOSStable)
	}
	for key, value := range c.topologyLabels() {
		if other, ok := c.NodeLabels[key]; ok && other != value {
			l.refuse("VKUBELET_NODE_LABELS", "another variable already sets %s to %q", key, value)
		}
	}
}

func (l *loader) checkNodeIPs() {
	const first, second = "VKUBELET_NODE_IP", "VKUBELET_NODE_SECOND_IP"
	c := &l.config
	for variable, ip := range map[string]*netip.Addr{first: &c.NodeIP, second: &c.NodeSecondIP} {
		if *ip = ip.Unmap(); ip.IsUnspecified() || ip.IsMulticast() || ip.Zone() != "" {
			l.refuse(variable, "the API server cannot connect to this address")
		}
	}
	if s := l.setting(first); strings.Contains(s.value, ",") {
		s.problem = errors.New("it takes one address, and " + second + " the other family's")
	}
	switch {
	case !c.NodeSecondIP.IsValid() || l.failed(first):
	case !c.NodeIP.IsValid():
		l.refuse(first, "%s needs it", second)
	case c.NodeIP.Is4() == c.NodeSecondIP.Is4():
		l.refuse(second, "it is of the same family as %s", first)
	}
}

func (l *loader) checkNodeCount() {
	const variable = "VKUBELET_NODE_COUNT"
	switch c := &l.config; {
	case c.Provider != Mock && c.Provider != "":
		l.refuse(variable, "only the mock provider serves more than one Node")
	case c.ProviderID != "":
		l.refuse(variable, "VKUBELET_PROVIDER_ID can identify only one Node")
	case c.Token != "" || c.BootstrapKubeconfig != "" || c.ServingCertCSR:
		l.refuse(variable, "a certificate from a CSR is for one Node, so use KUBECONFIG and no VKUBELET_SERVING_CERT_CSR")
	case len(c.NodeName)+len("-"+strconv.Itoa(c.NodeCount-1)) > validation.LabelValueMaxLength:
		l.refuse("VKUBELET_NODE_NAME", "it leaves no room for the number that %s adds", variable)
	}
}

func (c *Config) topologyLabels() map[string]string {
	labels := map[string]string{}
	for key, value := range map[string]LabelValue{
		v1.LabelTopologyZone: c.Zone, v1.LabelTopologyRegion: c.Region, v1.LabelInstanceTypeStable: c.InstanceType,
	} {
		if value != "" {
			labels[key] = string(value)
		}
	}
	return labels
}

func (l *loader) checkListeners() {
	c := &l.config
	c.ListenAddress = c.ListenAddress.Unmap()
	single := c.ListenAddress.IsValid() && !c.ListenAddress.IsUnspecified()
	if single && !c.NodeIP.IsValid() {
		c.NodeIP = c.ListenAddress.WithZone("")
	}

	host, port, _ := net.SplitHostPort(string(c.MetricsAddr))
	metricsIP, err := netip.ParseAddr(host)
	apart := single && err == nil && !metricsIP.IsUnspecified() && metricsIP != c.ListenAddress
	if c.KubeletPort != 0 && port == strconv.Itoa(c.KubeletPort) && !apart {
		l.refuse("KUBELET_PORT", "VKUBELET_METRICS_ADDR (%s) has the same port", c.MetricsAddr)
	}
}

func (l *loader) resolveStateDir() {
	if l.config.StateDir != "" {
		return
	}
	systemd, _, _ := strings.Cut(l.environ["STATE_DIRECTORY"], ":")
	home, xdg := l.environ["HOME"], l.environ["XDG_STATE_HOME"]
	var dir string
	switch {
	case filepath.IsAbs(systemd):
		dir = systemd
	case os.Geteuid() == 0:
		dir = "/var/lib/vkubelet"
	case filepath.IsAbs(xdg):
		dir = filepath.Join(xdg, "vkubelet")
	case !filepath.IsAbs(home):
		l.refuse("VKUBELET_STATE_DIR", "there is no HOME to put it in")
	case runtime.GOOS == "darwin":
		dir = filepath.Join(home, "Library", "Application Support", "vkubelet")
	default:
		dir = filepath.Join(home, ".local", "state", "vkubelet")
	}
	l.config.StateDir = Path(dir)
}

func (l *loader) loadCredentials() {
	c := &l.config
	if l.failed("KUBECONFIG") || l.loadJoining() {
		return
	}
	named := len(c.Kubeconfig) > 0
	if inCluster := l.environ["KUBERNETES_SERVICE_HOST"] != ""; !named && !inCluster {
		if l.environ["HOME"] == "" {
			l.refuse("KUBECONFIG", "the agent is not in a cluster, and has no HOME to look in; "+orJoin)
			return
		}
		c.Kubeconfig = PathList{filepath.Join(l.environ["HOME"], ".kube", "config")}
	}
	var err error
	if c.credentials, err = kube.LoadCredentials(c.Kubeconfig, string(c.Server)); err != nil && named {
		l.refuse("KUBECONFIG", "%w", err)
	} else if err != nil {
		l.refuse("KUBECONFIG", "%w; %s", err, orJoin)
	}
}

func (l *loader) loadCertificates() {
	const certVar, keyVar, caVar = "APISERVER_CERT_LOCATION", "APISERVER_KEY_LOCATION", "APISERVER_CA_CERT_LOCATION"
	c := &l.config
	c.clientCA = l.readAuthorities(caVar, c.ClientCAFile)
	if c.ServingCertCSR && c.CertFile != "" {
		l.refuse("VKUBELET_SERVING_CERT_CSR", "%s already gives the certificate, so unset one of them", certVar)
	}
	c.servingCert = l.readPair(certVar, keyVar, c.CertFile, c.KeyFile)
}

func (l *loader) readAuthorities(variable string, path Path) []byte {
	bundle := l.readFile(variable, path)
	if path != "" {
		_, err := certutil.ParseCertsPEM(bundle)
		l.setting(variable).refuse(err)
	}
	return bundle
}

// readPair returns nil if neither file is named, or if there is a mistake.
func (l *loader) readPair(certVar, keyVar string, certFile, keyFile Path) *tls.Certificate {
	cert, key := l.readFile(certVar, certFile), l.readFile(keyVar, keyFile)
	switch {
	case l.failed(certVar) || l.failed(keyVar) || certFile == "" && keyFile == "":
	case certFile == "":
		l.refuse(certVar, "%s needs it", keyVar)
	case keyFile == "":
		l.refuse(keyVar, "%s needs it", certVar)
	default:
		pair, err := tls.X509KeyPair(cert, key)
		if err == nil {
			return &pair
		}
		l.refuse(certVar, "it makes no pair with %s=%q: %w", keyVar, keyFile, err)
	}
	return nil
}

func (l *loader) readFile(variable string, path Path) []byte {
	if path == "" {
		return nil
	}
	data, err := os.ReadFile(string(path))
	l.setting(variable).refuse(err)
	return data
}
