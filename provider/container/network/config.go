//go:build linux

package network

import (
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/utils"

	"github.com/vkubelet/vkubelet/provider"
)

// clusterConfig is the first valid configuration in ConfDir.
func (o Options) clusterConfig() (cniConfig, error) {
	files, err := libcni.ConfFiles(string(o.ConfDir), []string{".conflist", ".conf", ".json"})
	if err != nil {
		return cniConfig{}, fmt.Errorf("read the CNI configuration: %w", err)
	}
	slices.Sort(files)
	var skipped strings.Builder
	for _, file := range files {
		list, err := readConfig(file)
		if err != nil {
			fmt.Fprintf(&skipped, " (%s is not valid: %v)", filepath.Base(file), err)
			continue
		}
		// The next file is no substitute: its pods would be on the wrong network.
		if err := o.findPluginsOf(list); err != nil {
			return cniConfig{}, fmt.Errorf("%s cannot be used yet: %w", file, err)
		}
		return configOf(list), nil
	}
	return cniConfig{}, fmt.Errorf("no CNI configuration in %s%s: %w", o.ConfDir, skipped.String(), installAddOn)
}

func readConfig(file string) (list *libcni.NetworkConfigList, err error) {
	if filepath.Ext(file) == ".conflist" {
		list, err = libcni.NetworkConfFromFile(file)
	} else {
		list, err = readSinglePlugin(file)
	}
	if err != nil {
		return nil, err
	}
	if err := utils.ValidateNetworkName(list.Name); err != nil {
		return nil, err
	}
	return list, nil
}

//nolint:staticcheck // Add-ons still write the single-plugin form, which only the deprecated calls read.
func readSinglePlugin(file string) (*libcni.NetworkConfigList, error) {
	plugin, err := libcni.ConfFromFile(file)
	if err != nil {
		return nil, err
	}
	return libcni.ConfListFromConf(plugin)
}

// cniConfig is a CNI configuration list that refers to no other file.
type cniConfig struct {
	CNIVersion string            `json:"cniVersion"`
	Name       string            `json:"name"`
	Plugins    []json.RawMessage `json:"plugins"`
}

func configOf(list *libcni.NetworkConfigList) cniConfig {
	conf := cniConfig{CNIVersion: list.CNIVersion, Name: list.Name}
	for _, plugin := range list.Plugins {
		conf.Plugins = append(conf.Plugins, plugin.Bytes)
	}
	return conf
}

func (c cniConfig) list() (*libcni.NetworkConfigList, error) {
	data, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	return libcni.NetworkConfFromBytes(data)
}

func (o Options) withDefaults() Options {
	if len(o.BinDirs) == 0 {
		o.BinDirs = []string{"/opt/cni/bin", "/usr/lib/cni", "/usr/libexec/cni"}
	}
	return o
}

// Check says what the host lacks for a bridge network. A cluster's own network
// lacks nothing yet: its add-on installs the plugins once the Node exists.
func (o Options) Check() error {
	if !o.Bridge {
		return nil
	}
	var missing []string
	if err := o.withDefaults().findPlugins("bridge", "host-local", "portmap"); err != nil {
		missing = append(missing, err.Error())
	}
	for _, program := range []string{"iptables", "iptables-restore"} {
		if _, err := exec.LookPath(program); err != nil {
			missing = append(missing, program+" is not on PATH: install the iptables package")
			break
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("VKUBELET_POD_NETWORK=bridge cannot work: %w", provider.Fix(strings.Join(missing, "; ")))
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
