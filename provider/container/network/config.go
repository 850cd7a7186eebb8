//go:build linux

package network

import (
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/utils"
)

// clusterConfig is the first valid configuration in ConfDir.
func (o Options) clusterConfig() (config, error) {
	files, err := libcni.ConfFiles(o.ConfDir, []string{".conflist", ".conf", ".json"})
	if err != nil {
		return config{}, fmt.Errorf("read the CNI configuration: %w", err)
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
			return config{}, fmt.Errorf("%s cannot be used yet: %w", file, err)
		}
		return configOf(list), nil
	}
	return config{}, fmt.Errorf("no CNI configuration in %s%s: install the cluster's network add-on, "+
		"or set VKUBELET_POD_NETWORK=bridge, which needs none", o.ConfDir, skipped.String())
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

// config is a CNI configuration list that refers to no other file.
type config struct {
	CNIVersion string            `json:"cniVersion"`
	Name       string            `json:"name"`
	Plugins    []json.RawMessage `json:"plugins"`
}

func configOf(list *libcni.NetworkConfigList) config {
	conf := config{CNIVersion: list.CNIVersion, Name: list.Name}
	for _, plugin := range list.Plugins {
		conf.Plugins = append(conf.Plugins, plugin.Bytes)
	}
	return conf
}

func (c config) list() (*libcni.NetworkConfigList, error) {
	data, err := json.Marshal(c)
	if err != nil {
		return nil, err
	}
	return libcni.NetworkConfFromBytes(data)
}
