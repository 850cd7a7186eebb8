package agent

import (
	"errors"
	"net/netip"
	"net/url"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/component-helpers/node/util/sysctl"
)

// checkContainer fills in and loads what only the container provider uses.
func (l *loader) checkContainer() {
	c := &l.config
	if c.Provider != Container {
		return
	}
	c.registryCA = l.readAuthorities("VKUBELET_REGISTRY_CA", c.RegistryCAFile)
	l.readFile("VKUBELET_RESOLV_CONF", c.ResolvConf)
	if slices.ContainsFunc(c.CNIBinDirs, func(dir string) bool { return strings.Contains(dir, ",") }) {
		l.refuse("VKUBELET_CNI_BIN_DIR", "it has a comma")
	}

	// Only a file that the operator names has to exist.
	l.readFile("VKUBELET_DOCKER_CONFIG", c.DockerConfig)
	dir, home := l.environ["DOCKER_CONFIG"], l.environ["HOME"]
	if home == "" && os.Geteuid() == 0 {
		home = "/root" // systemd sets no HOME for a unit without User=
	}
	if dir == "" && home != "" {
		dir = filepath.Join(home, ".docker")
	}
	if c.DockerConfig == "" && dir != "" {
		c.DockerConfig = Path(filepath.Join(dir, "config.json"))
	}
}

// Addresses are IP addresses, in their usual spelling.
type Addresses []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Addresses) UnmarshalText(text []byte) (err error) {
	*a, err = parseList(text, func(item string) (string, error) {
		ip, err := netip.ParseAddr(item)
		if err != nil || ip.IsUnspecified() || ip.Zone() != "" {
			return "", errors.New("is not a server's IP address")
		}
		return ip.Unmap().String(), nil
	})
	return err
}

// Domain is a DNS name in lower case, with no final dot.
type Domain string

// UnmarshalText implements encoding.TextUnmarshaler.
func (d *Domain) UnmarshalText(text []byte) error {
	name := strings.ToLower(strings.TrimSuffix(string(text), "."))
	if len(validation.IsDNS1123Subdomain(name)) > 0 {
		return errors.New("not a DNS name")
	}
	*d = Domain(name)
	return nil
}

// Sysctls are names of sysctls, spelt with dots. A final * matches any ending.
type Sysctls []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *Sysctls) UnmarshalText(text []byte) (err error) {
	pattern := regexp.MustCompile(`^[a-z0-9][-_a-z0-9./]*\*?$`)
	*s, err = parseList(text, func(item string) (string, error) {
		if !pattern.MatchString(item) {
			return "", errors.New("is not the name of a sysctl")
		}
		if namespace, _, _ := sysctl.GetNamespace(item); namespace == sysctl.UnknownNamespace {
			return "", errors.New("would change the whole host, as it is not known to be namespaced")
		}
		return sysctl.NormalizeName(item), nil
	})
	return err
}

// Registries are image registries, each a host or host:port.
type Registries []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Registries) UnmarshalText(text []byte) (err error) {
	*r, err = parseList(text, parseRegistry)
	return err
}

func parseRegistry(name string) (string, error) {
	u, err := url.Parse("//" + name)
	if err != nil || u.Host != name || !isHost(u.Hostname()) || u.Port() != "" && !isPort(u.Port()) {
		return "", errors.New("is not a registry's host or host:port")
	}
	return strings.ToLower(name), nil
}

// Mirror serves a registry's images.
type Mirror struct {
	Registry string
	URL      *url.URL
}

// Mirrors are in the order in which they are tried.
type Mirrors []Mirror

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *Mirrors) UnmarshalText(text []byte) (err error) {
	*m, err = parseList(text, func(pair string) (Mirror, error) {
		name, address, paired := strings.Cut(pair, "=")
		registry, err := parseRegistry(strings.TrimSpace(name))
		if !paired || err != nil {
			return Mirror{}, errors.New("does not start with a registry's host and =")
		}
		var server ServerURL
		if server.UnmarshalText([]byte(strings.TrimSpace(address))) != nil {
			return Mirror{}, errors.New("does not end in an http or https URL that has no user, password or query")
		}
		return Mirror{registry, server.URL()}, nil
	})
	return err
}
