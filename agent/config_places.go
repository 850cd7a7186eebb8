package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"

	"k8s.io/apimachinery/pkg/util/validation"
)

// Path is an absolute path. A relative one starts at the working directory.
type Path string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	if strings.IndexAny(string(text), `~$%"'`) == 0 {
		return fmt.Errorf("no shell reads this value, so spell the path out without the %c", text[0])
	}
	path, err := filepath.Abs(string(text))
	*p = Path(path)
	return err
}

// PathList holds absolute paths, written with colons between them.
type PathList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *PathList) UnmarshalText(text []byte) error {
	for _, entry := range splitPaths(string(text)) {
		var path Path
		if err := path.UnmarshalText([]byte(entry)); err != nil {
			return err
		}
		*l = append(*l, string(path))
	}
	return nil
}

// FolderList holds absolute paths, written with commas or colons between them.
type FolderList []string

// UnmarshalText implements encoding.TextUnmarshaler.
func (l *FolderList) UnmarshalText(text []byte) error {
	if strings.Contains(string(text), " /") || strings.Contains(string(text), ";") {
		return errors.New("this looks like several paths with something else between them")
	}
	return (*PathList)(l).UnmarshalText(text)
}

// SearchPath is a value for PATH.
type SearchPath string

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *SearchPath) UnmarshalText(text []byte) error {
	dirs := splitPaths(string(text))
	for _, dir := range dirs {
		if !filepath.IsAbs(dir) || strings.Contains(dir, ",/") || strings.Contains(dir, ";/") {
			return fmt.Errorf("%q is not one absolute path", dir)
		}
	}
	*p = SearchPath(strings.Join(dirs, ":"))
	return nil
}

func splitPaths(list string) (paths []string) {
	for path := range strings.SplitSeq(list, ":") {
		if path = strings.TrimSpace(path); path != "" {
			paths = append(paths, path)
		}
	}
	return paths
}

// ServerURL is the API server's address, with its scheme.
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
	case err != nil || !isHost(u.Hostname()) || u.Port() != "" && !isPort(u.Port()):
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
	if err != nil || !isPort(port) || host != "" && !isHost(host) {
		return errors.New("not an address with a port")
	}
	*a = BindAddress(text)
	return nil
}

func isHost(host string) bool {
	_, err := netip.ParseAddr(host)
	return err == nil || len(validation.IsDNS1123SubdomainWithUnderscore(strings.ToLower(strings.TrimSuffix(host, ".")))) == 0
}

func isPort(port string) bool {
	_, err := strconv.ParseUint(port, 10, 16)
	return err == nil
}
