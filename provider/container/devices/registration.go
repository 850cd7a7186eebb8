package devices

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"

	"google.golang.org/grpc"
	v1 "k8s.io/api/core/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

const socketFolder = "device-plugins"

// Run takes the plugins that register through kubelet.sock, until ctx ends.
func (m *Manager) Run(ctx context.Context) error {
	m.mu.Lock()
	for _, r := range m.resources {
		if r.devices == nil {
			m.beginGracePeriod(r)
		}
	}
	m.mu.Unlock()
	context.AfterFunc(ctx, m.stopTimers)

	registration := &registrationServer{manager: m, lifetime: ctx}
	defer registration.serving.Wait()
	return m.opts.Plugins.Serve(ctx, socketFolder+"/kubelet.sock", m.clearSockets, func(server *grpc.Server) {
		pluginapi.RegisterRegistrationServer(server, registration)
	})
}

func (m *Manager) stopTimers() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.stopped = true
	for _, r := range m.resources {
		r.endGracePeriod()
	}
}

// clearSockets tells the plugins to register again: each watches its own socket, or else kubelet.sock.
func (m *Manager) clearSockets() {
	entries, _ := os.ReadDir(m.opts.Plugins.Path(socketFolder)) // Serve reports a folder that it cannot use
	for _, entry := range entries {
		if entry.Type() != fs.ModeSocket {
			continue
		}
		if err := os.Remove(m.opts.Plugins.Path(socketFolder, entry.Name())); err != nil {
			m.opts.Log.Warn("a device plugin may not register again until it is restarted", "error", err)
		}
	}
}

type registrationServer struct {
	pluginapi.UnimplementedRegistrationServer
	manager *Manager
	// lifetime outlasts the call of Register, as the use of a plugin does.
	lifetime context.Context
	serving  sync.WaitGroup
}

func (s *registrationServer) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	opts := s.manager.opts
	p := plugins.Plugin{Name: request.ResourceName, Endpoint: opts.Plugins.Path(socketFolder, request.Endpoint), Versions: []string{request.Version}}
	// The first result is the answer, and nobody waits for the second.
	results := make(chan error, 2)
	s.serving.Go(func() {
		err := s.manager.Serve(s.lifetime, p, func() {
			opts.Log.Info("device plugin registered", "resource", p.Name, "path", p.Endpoint)
			results <- nil
		})
		if s.lifetime.Err() == nil {
			opts.Log.Warn("a device plugin is out of use until it registers again", "path", p.Endpoint, "error", err)
		}
		results <- err
	})
	return &pluginapi.Empty{}, <-results
}

// Serve implements plugins.Handler.
func (m *Manager) Serve(ctx context.Context, announced plugins.Plugin, registered func()) error {
	name := v1.ResourceName(announced.Name)
	if !slices.Contains(announced.Versions, pluginapi.Version) {
		return fmt.Errorf("requested API versions %.100q are not supported; the node speaks %q", announced.Versions, pluginapi.Version)
	}
	if !isExtended(name) {
		return fmt.Errorf("the ResourceName %.400q is invalid: it must be an extended resource, such as example.com/device", name)
	}
	p, err := connect(ctx, name, announced.Endpoint)
	if err != nil {
		return err
	}
	defer p.conn.Close()
	r, err := m.attach(p)
	if err != nil {
		return err
	}
	defer m.detach(r, p)
	if err := m.catalog.add(name); err != nil {
		return fmt.Errorf("cannot record the resource %s: %w", name, err)
	}
	registered()

	return p.watch(ctx, func(devices deviceList) {
		if !m.update(r, p, devices) {
			return
		}
		if err := m.catalog.setCapacity(name, len(devices)); err != nil {
			m.opts.Log.Warn("cannot record a resource's capacity", "resource", name, "error", err)
		}
	})
}
