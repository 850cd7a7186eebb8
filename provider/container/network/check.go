//go:build linux

package network

import (
	"cmp"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
)

func (o Options) withDefaults() Options {
	if len(o.BinDirs) == 0 {
		o.BinDirs = []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"}
	}
	o.ConfDir = cmp.Or(o.ConfDir, "/etc/cni/net.d")
	return o
}

// Check says what the host lacks for a bridge network. A cluster's own network
// lacks nothing yet: its add-on installs the plugins once the Node exists.
func (o Options) Check() error {
	if !o.Bridge {
		return nil
	}
	var lacks []string
	if err := o.withDefaults().findPlugins("bridge", "host-local", "portmap"); err != nil {
		lacks = append(lacks, err.Error())
	}
	for _, program := range []string{"iptables", "iptables-restore"} {
		if _, err := exec.LookPath(program); err != nil {
			lacks = append(lacks, program+" is not on PATH: install the iptables package")
			break
		}
	}
	if len(lacks) > 0 {
		return errors.New("VKUBELET_POD_NETWORK=bridge cannot work: " + strings.Join(lacks, "; "))
	}
	return nil
}

func (o Options) findPlugins(names ...string) error {
	missing := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(names))), func(name string) bool {
		_, err := invoke.FindInPath(name, o.BinDirs)
		return name == "" || err == nil
	})
	if len(missing) == 0 {
		return nil
	}
	return fmt.Errorf("CNI plugins are missing from %s: %s (install the containernetworking-plugins package, or set VKUBELET_CNI_BIN_DIR)",
		strings.Join(o.BinDirs, ", "), strings.Join(missing, ", "))
}

func (o Options) findPluginsOf(list *libcni.NetworkConfigList) error {
	var names []string
	for _, plugin := range list.Plugins {
		names = append(names, plugin.Network.Type, plugin.Network.IPAM.Type)
	}
	return o.findPlugins(names...)
}
