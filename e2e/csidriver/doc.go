// Package csidriver is a small CSI driver for tests, on Linux. A persistent volume is a folder
// that it binds, and an inline one a tmpfs. It registers itself, records its calls, and
// notes each that breaks a rule of the CSI specification. A test can have it hang, fail or restart.
//
// Package attacher serves its VolumeAttachments, and serve is the driver as a program.
package csidriver
