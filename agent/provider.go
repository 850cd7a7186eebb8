package agent

import (
	"context"
	"errors"
	"fmt"

	"k8s.io/apimachinery/pkg/types"

	"github.com/vkubelet/vkubelet/agent/offline"
	"github.com/vkubelet/vkubelet/agent/pods/static"
	"github.com/vkubelet/vkubelet/agent/statedir"
	"github.com/vkubelet/vkubelet/provider"
)

// canOpenOffline reports whether the provider needs nothing of the API server to open.
func (a *agent) canOpenOffline() bool {
	can := a.Config.Kind.Capabilities
	return can.HostLocal && (!can.NeedsClusterID || a.Config.ClusterID != "")
}

// opensOffline reports whether the provider may have pods on this host, which need
// supervision whether or not the API server answers. An unbound state directory has
// none but static ones, and else stays unbound until the claim so that a mistyped name can be corrected.
func (a *agent) opensOffline() bool {
	return a.canOpenOffline() && (a.state.Tenant() != statedir.Tenant{} || a.Config.StaticPodPath != "")
}

// openLocalSources reads the last known pods and the static ones, for a provider whose pods live on this host.
func (a *agent) openLocalSources() error {
	config := a.Config
	if !config.Kind.Capabilities.HostLocal {
		return nil
	}
	key, err := config.OfflineKey()
	if err != nil {
		return err
	}
	if a.lastKnown, err = offline.Open(offline.Options{StateDir: a.state.Path(), Pods: config.OfflinePods, Key: key, Log: a.Log}); err != nil {
		return err
	}
	a.launch("record of the last known pods", a.lastKnown.Run)

	a.staticPods = static.Open(static.Options{Path: string(config.StaticPodPath), NodeName: config.NodeName, StateDir: a.state.Path(), Log: a.Log})
	a.launch("static pod files", func(ctx context.Context) error { return a.staticPods.Run(ctx, a.link.staticPodsChanged) })
	return nil
}

// openProvider opens the provider, unless it is open, and runs it for the rest of the agent's life.
func (a *agent) openProvider(ctx context.Context, clusterID string) (provider.Provider, error) {
	a.opening.Lock()
	defer a.opening.Unlock()
	if a.provider != nil {
		return a.provider, nil
	}
	if err := a.state.Bind(); err != nil {
		return nil, err
	}
	opened, err := a.Config.ProviderSettings.Open(ctx, provider.Host{
		NodeName:  a.Config.NodeName,
		ClusterID: clusterID,
		NodeIPs:   a.link.nodeIPs,
		PodCIDRs:  a.link.podCIDRs,
		Pods:      a.link.pods,
		Services:  a.link.services,
		Offline:   a.offline,
		Exports:   a.link.exports(),
		Storage:   a.link.storage(),
		StateDir:  a.state.Path(),
		Log:       a.Log,
		Observer:  &a.link,
		Journal:   &a.link,
	})
	if err == nil && opened == nil {
		err = errors.New("its Open returned neither a provider nor an error")
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the %s provider: %w", a.Config.Provider, err)
	}
	a.provider = opened
	a.launch(a.Config.Provider+" provider", opened.Run)
	a.forgetRemovedPods(opened)
	return opened, nil
}

// forgetRemovedPods drops the last known pods that a crash left behind.
func (a *agent) forgetRemovedPods(opened provider.Provider) {
	if a.lastKnown == nil {
		return
	}
	var uids []types.UID
	for _, known := range provider.KnownPods(opened) {
		uids = append(uids, known.Pod.UID)
	}
	a.lastKnown.Retain(uids)
}

// openedProvider waits for an openProvider that is under way. It returns nil if none has succeeded.
func (a *agent) openedProvider() provider.Provider {
	a.opening.Lock()
	defer a.opening.Unlock()
	return a.provider
}
