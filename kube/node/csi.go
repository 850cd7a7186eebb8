package node

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/vkubelet/vkubelet/provider"
)

const (
	// attachDetachAnnotation has the attach/detach controller attach the volumes of the Node's pods.
	attachDetachAnnotation = "volumes.kubernetes.io/controller-managed-attach-detach"
	// nodeIDAnnotation maps each driver to its name for the node, in JSON.
	nodeIDAnnotation = "csi.volume.kubernetes.io/nodeid"

	// registrationGrace is how long the drivers of the agent's last run stay listed before they register again.
	registrationGrace = time.Minute

	// The first two are the API server's bounds on a CSINode's driver.
	maxDriverName, maxNodeID, maxTopologyKeys = 63, 256, 64
)

// CSIState is what a Node's CSINode should say. The API server's Node has the drivers' topology by then.
type CSIState struct {
	NodeUID types.UID
	Drivers []provider.CSIDriver
	// Awaited names the drivers of the agent's last run that may yet register again.
	Awaited []string
}

// setStorage sets volumesInUse and the drivers' topology, and adds to the agent's annotations. As under
// the kubelet, nothing removes a topology label: volumes are bound by it while their driver is away.
func (d description) setStorage(node *v1.Node, annotations map[string]string) {
	storage := d.info.Storage
	if storage == nil {
		return
	}
	annotations[attachDetachAnnotation] = "true"
	node.Status.VolumesInUse = nil
	for _, volume := range storage.InUse {
		node.Status.VolumesInUse = append(node.Status.VolumesInUse, volume.UniqueName())
	}

	nodeIDs := map[string]string{}
	maps.Copy(nodeIDs, d.awaitedDrivers)
	for _, driver := range storage.Drivers {
		if checkDriver(driver, node) == nil {
			maps.Copy(node.Labels, driver.Topology)
			nodeIDs[driver.Name] = driver.NodeID
		}
	}
	delete(node.Annotations, nodeIDAnnotation)
	if len(nodeIDs) > 0 {
		encoded, _ := json.Marshal(nodeIDs) // strings always encode
		annotations[nodeIDAnnotation] = string(encoded)
	}
}

// checkDriver keeps off the Node what the API server would refuse, since that would stop the Node's status
// and every other driver. It also keeps a driver from changing a label by which pods and volumes were placed.
func checkDriver(driver provider.CSIDriver, node *v1.Node) error {
	switch {
	case len(driver.Name) > maxDriverName || len(validation.IsDNS1123Subdomain(strings.ToLower(driver.Name))) > 0:
		return fmt.Errorf("its name must be a domain name of at most %d characters", maxDriverName)
	case driver.NodeID == "":
		return errors.New("driverNodeID must not be empty")
	case len(driver.NodeID) > maxNodeID:
		return fmt.Errorf("its node ID is longer than %d bytes", maxNodeID)
	case len(driver.Topology) > maxTopologyKeys:
		return fmt.Errorf("its topology has more than %d keys", maxTopologyKeys)
	}
	for _, key := range slices.Sorted(maps.Keys(driver.Topology)) {
		value := driver.Topology[key]
		if faults := slices.Concat(validation.IsQualifiedName(key), validation.IsValidLabelValue(value)); len(faults) > 0 {
			return fmt.Errorf("its topology %.320q:%.64q is not a valid label: %s", key, value, faults[0])
		}
		switch existing, exists := node.Labels[key]; {
		case exists && existing != value:
			return fmt.Errorf("detected topology value collision: driver reported %q:%q but existing label is %q:%q", key, value, key, existing)
		case !exists && isRestricted(key):
			return fmt.Errorf("a node may not give itself this label of its topology; an administrator can: kubectl label node %s %s=%s", node.Name, key, value)
		}
	}
	return nil
}

// listedDrivers returns the node ID of each driver that the Node, which may be nil, names.
func listedDrivers(node *v1.Node) (nodeIDs map[string]string) {
	if node == nil || json.Unmarshal([]byte(node.Annotations[nodeIDAnnotation]), &nodeIDs) != nil {
		return nil
	}
	return nodeIDs
}

// stillAwaited leaves out the drivers that have registered, which are from then on removed as soon as they leave.
func stillAwaited(awaited map[string]string, storage *provider.NodeStorage) map[string]string {
	if storage == nil {
		return nil
	}
	awaited = maps.Clone(awaited) // snapshots share it
	for _, driver := range storage.Drivers {
		delete(awaited, driver.Name)
	}
	return awaited
}

// expireAwaitedDrivers drops the drivers that have not come back after registrationGrace.
func (c *Controller) expireAwaitedDrivers(ctx context.Context) {
	if d, _ := c.snapshot(); len(d.awaitedDrivers) == 0 {
		return
	}
	timer := time.AfterFunc(registrationGrace, func() {
		c.update(func() { c.description.awaitedDrivers = nil })
		c.wake.Notify()
	})
	context.AfterFunc(ctx, func() { timer.Stop() })
}

// reportDrivers passes on the drivers that the server's Node has, and warns once of each other.
func (c *Controller) reportDrivers(d description, node *v1.Node) {
	if d.info.Storage == nil {
		return
	}
	state := CSIState{NodeUID: node.UID, Awaited: slices.Sorted(maps.Keys(d.awaitedDrivers))}
	var refusals []string
	for _, driver := range d.info.Storage.Drivers {
		err := checkDriver(driver, node)
		if err == nil {
			state.Drivers = append(state.Drivers, driver)
			continue
		}
		refusal := fmt.Sprintf("The cluster is not told of CSI driver %.64q: %v", driver.Name, err)
		if !slices.Contains(c.driverRefusals, refusal) {
			c.opts.Log.Warn("the cluster is not told of a CSI driver", "driver", driver.Name, "error", err)
			c.opts.Event(v1.EventTypeWarning, "InvalidCSIDriver", refusal)
		}
		refusals = append(refusals, refusal)
	}
	c.driverRefusals = refusals
	if c.opts.CSIChanged != nil && !reflect.DeepEqual(state, c.csiState) {
		c.csiState = state
		c.opts.CSIChanged(state)
	}
}
