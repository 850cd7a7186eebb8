package setting

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// ServerURL is an HTTP server's address. Its scheme is https unless the operator gives another.
type ServerURL string

// UnmarshalText implements encoding.TextUnmarshaler.
func (s *ServerURL) UnmarshalText(text []byte) error {
	address := string(text)
	if !strings.Contains(address, "://") {
		address = "https://" + address
	}
	// url.Parse's error is not passed on, because it quotes any password.
	u, err := url.Parse(address)
	switch {
	case err != nil || !IsHost(u.Hostname()) || u.Port() != "" && !isPort(u.Port()):
		return errors.New("not a server's address")
	case regexp.MustCompile(`(?i)^` + tokenPattern + `$`).MatchString(u.Host):
		return errors.New("this looks like a token, which belongs in VKUBELET_TOKEN")
	case u.Scheme != "https" && u.Scheme != "http":
		return errors.New("unknown scheme")
	case u.User != nil || u.RawQuery != "" || u.Fragment != "":
		return errors.New("it may hold no user, password or query; credentials belong in the kubeconfig")
	}
	*s = ServerURL(strings.TrimRight(u.String(), "/"))
	return nil
}

// URL returns the address in parts.
func (s ServerURL) URL() *url.URL {
	u, _ := url.Parse(string(s)) // UnmarshalText made it from one
	return u
}

// BindAddress is a host and port to listen on, or empty for none.
type BindAddress string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *BindAddress) UnmarshalText(text []byte) error {
	if strings.EqualFold(string(text), "off") {
		return nil
	}
	host, port, err := net.SplitHostPort(string(text))
	if err != nil || !isPort(port) || host != "" && !IsHost(host) {
		return errors.New("not an address with a port")
	}
	*a = BindAddress(text)
	return nil
}

func (a BindAddress) String() string { return cmp.Or(string(a), "off") }

// Addresses are IP addresses, in their usual spelling.
type Addresses []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (a *Addresses) UnmarshalText(text []byte) (err error) {
	*a, err = ParseList(text, func(item string) (string, error) {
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

// Registries are image registries, each a host or host:port.
type Registries []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (r *Registries) UnmarshalText(text []byte) (err error) {
	*r, err = ParseList(text, parseRegistry)
	return err
}

func parseRegistry(name string) (string, error) {
	u, err := url.Parse("//" + name)
	if err != nil || u.Host != name || !IsHost(u.Hostname()) || u.Port() != "" && !isPort(u.Port()) {
		return "", errors.New("is not a registry's host or host:port")
	}
	return strings.ToLower(name), nil
}

// Mirror serves a registry's images.
type Mirror struct {
	// Registry is as images spell it, such as docker.io.
	Registry string
	// URL's path, if any, goes before each repository's name.
	URL *url.URL
}

func (m Mirror) String() string { return m.Registry + "=" + Redact(m.URL.String()) }

// Mirrors are in the order in which they are tried.
type Mirrors []Mirror

// UnmarshalText implements encoding.TextUnmarshaler.
func (m *Mirrors) UnmarshalText(text []byte) (err error) {
	*m, err = ParseList(text, func(pair string) (Mirror, error) {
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

// IsHost reports whether the text is a DNS name or an IP address.
func IsHost(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || len(validation.IsDNS1123SubdomainWithUnderscore(strings.ToLower(strings.TrimSuffix(host, ".")))) == 0
}

func isPort(port string) bool {
	_, err := strconv.ParseUint(port, 10, 16)
	return err == nil
}
