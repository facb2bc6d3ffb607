"""The networks of the TARO, PROB and TAPM papers."""
