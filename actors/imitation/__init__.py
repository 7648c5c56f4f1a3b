"""An object store on loopback that serves local data with a delay and a bandwidth."""
