// Package csi mounts the volumes of CSI drivers, at the paths at which the kubelet does.
//
// A persistent volume is staged once for the node, and then published for each pod that uses
// it. An inline volume is only published. Each step is on record before the driver hears of
// it, and is undone until the driver has confirmed that, whatever came of the step.
package csi
