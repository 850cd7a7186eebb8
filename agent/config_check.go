package agent

import (
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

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
	switch {
	case !c.FeatureGates.Admission || c.AdmissionPort == 0:
	case c.AdmissionPort == c.KubeletPort:
		l.refuse(admissionPortVariable, "KUBELET_PORT is the same port")
	case port == strconv.Itoa(c.AdmissionPort) && !apart:
		l.refuse(admissionPortVariable, "VKUBELET_METRICS_ADDR (%s) has the same port", c.MetricsAddr)
	}
}

// listenOn returns the address for a listener that the API server connects to.
func (c *Config) listenOn(port int) string {
	var host string
	if c.ListenAddress.IsValid() {
		host = c.ListenAddress.String()
	}
	return net.JoinHostPort(host, strconv.Itoa(port))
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
