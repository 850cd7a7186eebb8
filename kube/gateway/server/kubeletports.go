package server

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/vkubelet/vkubelet/kube/gateway"
	"github.com/vkubelet/vkubelet/kube/gateway/ports"
)

// owners names the node of each kubelet port.
type owners map[int32]string

type kubeletPortsOptions struct {
	Pool     *ports.Pool
	Listen   func(port int32, node string, request gateway.Request) (io.Closer, error)
	IsMember func(node string) bool
	// Changed must not block.
	Changed func()
	Log     *slog.Logger
}

// kubeletPorts gives each node one port for its kubelet API, and listens there.
type kubeletPorts struct {
	opts kubeletPortsOptions

	mu     sync.Mutex
	byNode map[string]kubeletPort
	// former has the last owner of each freed port, who may have it back until another gets it.
	// So a node that comes and goes uses up no ports.
	former owners
}

type kubeletPort struct {
	number   int32
	listener io.Closer
}

func newKubeletPorts(opts kubeletPortsOptions) *kubeletPorts {
	return &kubeletPorts{opts: opts, byNode: map[string]kubeletPort{}, former: owners{}}
}

// restore gives the nodes their ports after a start. A node can advertise any port, so its
// word counts only for a port that the last gateway did not record, and no other Node names.
func (k *kubeletPorts) restore(recorded owners, advertised map[int32][]string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	claim := func(port int32, node string) {
		if !k.opts.Pool.Claim(port) {
			return
		}
		if _, err := k.open(port, node); err != nil && !errors.Is(err, errNotMember) {
			k.opts.Log.Warn("cannot give a node its kubelet port back", "node", node, "error", err)
		}
	}
	for _, port := range slices.Sorted(maps.Keys(recorded)) {
		claim(port, recorded[port])
	}
	for port, nodes := range advertised {
		if recorded[port] == "" && len(nodes) == 1 {
			claim(port, nodes[0])
		}
	}
}

// assign returns the node's port, and finds it one if need be.
func (k *kubeletPorts) assign(ctx context.Context, node string) (int32, error) {
	if port := k.portOf(node); port != 0 {
		return port, nil
	}
	if port, found := k.reclaim(node); found {
		return port, k.opts.Pool.Sync(ctx)
	}
	for {
		port, err := k.opts.Pool.Take(ctx)
		if err != nil {
			return 0, err
		}
		k.mu.Lock()
		port, err = k.open(port, node)
		k.mu.Unlock()
		if !errors.Is(err, syscall.EADDRINUSE) {
			return port, err
		}
	}
}

// reclaim gives the node the port that it had last, if nobody has had it since.
func (k *kubeletPorts) reclaim(node string) (port int32, found bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for port, owner := range k.former {
		if owner == node && k.opts.Pool.Claim(port) {
			held, err := k.open(port, node)
			return held, err == nil
		}
	}
	return 0, false
}

var errNotMember = errors.New("its Node has left")

// open listens for the node on a port from the Pool, or returns the port to the Pool.
// It returns the node's port, which is another if it has one already. The caller holds the lock.
func (k *kubeletPorts) open(port int32, node string) (int32, error) {
	delete(k.former, port)
	if held, found := k.byNode[node]; found {
		k.opts.Pool.Release(port)
		return held.number, nil
	}
	if !k.opts.IsMember(node) {
		k.free(port, node)
		return 0, errNotMember
	}
	listener, err := k.opts.Listen(port, node, gateway.Request{Target: gateway.KubeletAPI})
	if err != nil {
		k.opts.Pool.Release(port)
		return 0, err
	}
	k.byNode[node] = kubeletPort{port, listener}
	k.opts.Changed()
	return port, nil
}

func (k *kubeletPorts) free(port int32, node string) {
	k.former[port] = node
	k.opts.Pool.Release(port)
}

// release frees the node's port, if it has one.
func (k *kubeletPorts) release(node string) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if held, found := k.byNode[node]; found {
		_ = held.listener.Close()
		delete(k.byNode, node)
		k.free(held.number, node)
		k.opts.Changed()
	}
}

// portOf returns zero for a node that has none.
func (k *kubeletPorts) portOf(node string) int32 {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.byNode[node].number
}

func (k *kubeletPorts) owners() owners {
	k.mu.Lock()
	defer k.mu.Unlock()
	all := owners{}
	for node, held := range k.byNode {
		all[held.number] = node
	}
	return all
}

// closeAll stops listening. The ports stay their nodes', for the next gateway.
func (k *kubeletPorts) closeAll() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, held := range k.byNode {
		_ = held.listener.Close()
	}
}
