// Package mount makes and removes what a runtime on Linux shows its containers: a pod's
// tmpfs, subPaths and mount points. A pod can change the folders that it works in at any
// time, and a file server behind them can hang.
package mount
