//go:build linux

package network

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	installAddOn   provider.Fix = "install the cluster's network add-on, or set VKUBELET_POD_NETWORK=bridge, which needs none"
	installPlugins provider.Fix = "install the containernetworking-plugins package, which the bridge and many add-ons need, or set VKUBELET_CNI_BIN_DIR"
)

// CheckAddOn says what the host lacks of the cluster's network. It changes nothing.
func (o Options) CheckAddOn() error {
	o = o.withDefaults()
	_, err := o.clusterConfig()
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, installAddOn):
		return fmt.Errorf("%w: %w", err, installAddOn)
	case slices.ContainsFunc(o.BinDirs, hasFiles):
		return err
	}
	noPlugin := fmt.Errorf("no CNI plugin in %s: %w", strings.Join(o.BinDirs, ", "), installPlugins)
	return &provider.Problems{Summary: "only pods on the host's network can run", List: []error{err, noPlugin}}
}

func hasFiles(dir string) bool {
	entries, _ := os.ReadDir(dir) // A folder that cannot be read has none to use.
	return len(entries) > 0
}
