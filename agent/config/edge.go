package config

import (
	"os"
	"path/filepath"

	"github.com/vkubelet/vkubelet/provider"
)

// OfflinePods says which pods start again with no API server.
type OfflinePods string

// The values of VKUBELET_OFFLINE_PODS.
const (
	OfflineTolerating OfflinePods = "tolerating"
	OfflineAll        OfflinePods = "all"
	OfflineNone       OfflinePods = "none"
)

// OfflineKeyName is the systemd credential under which Secrets are encrypted.
const OfflineKeyName = "vkubelet.offline-key"

// checkEdge refuses the edge settings where no pod lives on this host.
func (c *Config) checkEdge() {
	if c.Provider == "" || c.Kind.Capabilities.HostLocal {
		return
	}
	given := map[string]bool{
		"VKUBELET_STATIC_POD_PATH": c.StaticPodPath != "",
		"VKUBELET_OFFLINE_PODS":    c.OfflinePods == OfflineAll,
		"VKUBELET_OFFLINE_SECRETS": c.OfflineSecrets,
	}
	for name, isGiven := range given {
		if isGiven {
			c.Loader.Refuse(name, "it is for %s, and the %s provider's pods do not run on this host",
				c.providersThat(func(can provider.Capabilities) bool { return can.HostLocal }), c.Provider)
		}
	}
}

// OfflineKey returns the key for Secrets on disk, or nil if none are to be kept. Load does
// not read it, because systemd gives it only to the service, and not to a command run by hand.
func (c *Config) OfflineKey() ([]byte, error) {
	if !c.OfflineSecrets {
		return nil, nil
	}
	return os.ReadFile(filepath.Join(c.Loader.Getenv("CREDENTIALS_DIRECTORY"), OfflineKeyName))
}
