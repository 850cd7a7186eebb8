//go:build linux

package csi

import (
	"context"
	"fmt"
	"slices"
	"strings"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/apimachinery/pkg/util/version"

	"github.com/vkubelet/vkubelet/provider"
	"github.com/vkubelet/vkubelet/provider/container/plugins"
)

// These are the limits of the API server, which would refuse the whole CSINode for one driver.
const maxDriverName, maxNodeID = 63, 256

// driver is one registration.
type driver struct {
	info     provider.CSIDriver
	endpoint string
	// statsCalls has a slot for each call of NodeGetVolumeStats that may be in flight.
	statsCalls chan struct{}
}

// Serve implements plugins.Handler.
func (m *Manager) Serve(ctx context.Context, p plugins.Plugin, registered func()) error {
	if err := checkDriverName(p.Name); err != nil {
		return err
	}
	if !slices.ContainsFunc(p.Versions, isVersion1) {
		return fmt.Errorf("it supports the CSI versions %q, and the node only 1.x", p.Versions)
	}
	d := &driver{endpoint: p.Endpoint, statsCalls: make(chan struct{}, maxStatsCalls)}
	var err error
	if d.info, err = m.describe(ctx, p); err != nil {
		return err
	}
	m.locked(func() {
		m.drivers[p.Name] = append(m.drivers[p.Name], d)
		close(m.registered)
		m.registered = make(chan struct{})
	})
	m.host.Observer.NodeChanged()
	m.opts.Registered()
	registered()

	<-ctx.Done()
	m.locked(func() {
		m.drivers[p.Name] = slices.DeleteFunc(m.drivers[p.Name], func(other *driver) bool { return other == d })
		if len(m.drivers[p.Name]) == 0 {
			delete(m.drivers, p.Name)
		}
	})
	m.host.Observer.NodeChanged()
	return nil
}

// checkDriverName also makes the name safe in a path.
func checkDriverName(name string) error {
	if len(name) > maxDriverName || len(validation.IsDNS1123Subdomain(strings.ToLower(name))) > 0 {
		return fmt.Errorf("%.80q is not the name of a CSI driver, which is a DNS name of up to %d characters", name, maxDriverName)
	}
	return nil
}

func isVersion1(text string) bool {
	v, err := version.ParseGeneric(text)
	return err == nil && v.Major() == 1
}

// describe asks the driver what it knows of this node.
func (m *Manager) describe(ctx context.Context, p plugins.Plugin) (provider.CSIDriver, error) {
	conn, err := plugins.Dial(p.Endpoint)
	if err != nil {
		return provider.CSIDriver{}, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, m.timing.call)
	defer cancel()
	answer, err := spec.NewNodeClient(conn).NodeGetInfo(ctx, &spec.NodeGetInfoRequest{})
	if err != nil {
		return provider.CSIDriver{}, fmt.Errorf("NodeGetInfo: %w", clean(err))
	}
	info := provider.CSIDriver{
		Name: p.Name, NodeID: answer.GetNodeId(), MaxVolumes: max(answer.GetMaxVolumesPerNode(), 0),
		Topology: answer.GetAccessibleTopology().GetSegments(),
	}
	if info.NodeID == "" || len(info.NodeID) > maxNodeID {
		return info, fmt.Errorf("NodeGetInfo: node_id must have from 1 to %d bytes", maxNodeID)
	}
	if problems := metavalidation.ValidateLabels(info.Topology, field.NewPath("accessible_topology")); len(problems) > 0 {
		return info, fmt.Errorf("NodeGetInfo: %w", problems[0])
	}
	return info, nil
}

// newest returns the driver that gets the calls, or nil. The caller holds mu.
func (m *Manager) newest(name string) *driver {
	if all := m.drivers[name]; len(all) > 0 {
		return all[len(all)-1]
	}
	return nil
}

func (m *Manager) findDriver(name string) (*driver, error) {
	if err := m.opts.Dir.Problem(); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if d := m.newest(name); d != nil {
		return d, nil
	}
	return nil, fmt.Errorf("driver name %s not found in the list of registered CSI drivers", name)
}
